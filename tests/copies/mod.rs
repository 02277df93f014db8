//! Snapshots, pauses and moves of running disks.

mod linux;
mod moves;
mod pauses;
mod snapshots;

use gangway_rig::{Process, command, wait_until};

use crate::support::*;

/// Starts a command that copies the disk `name`, and returns once that is under way.
fn start_copy(host: &Host, name: &str, line: &str) -> Process {
    let mut client = command(BINARY, line);
    client.env("GANGWAY_CONTROL", "control.sock");
    let client = Process::spawn(client, host.directory.path(), "client");
    wait_until("the copy is under way", || listed(host, name)["copy"]["done"].as_u64() > Some(0));
    client
}

/// Returns what it has complained of.
fn await_end(mut client: Process) -> String {
    wait_until("the command ends", || client.has_exited());
    client.log()
}
