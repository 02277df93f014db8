//! Assertions about the daemon as a whole.

use std::path::Path;
use std::time::Duration;

use gangway_rig::{Daemon, Process, command, wait_until};

use super::BINARY;

/// Checks that the daemon refuses `arguments` with one line that contains `cause`.
#[track_caller]
pub fn assert_refused(directory: &Path, arguments: &str, cause: &str) {
    let mut process = Process::spawn(command(BINARY, arguments), directory, "refused");
    wait_until("the daemon exits", || process.has_exited() || process.log().contains("ready;"));
    let (status, message) = (process.terminate(), process.log());
    assert!(matches!(status.code(), Some(1 | 2)), "{arguments}: {status}");
    assert!(message.lines().count() == 1 && message.contains(cause), "{arguments}: {message}");
}

/// CPU time is a count of work done, so a busy machine cannot make this fail.
#[track_caller]
pub fn assert_idle(daemon: &Daemon) {
    let before = daemon.cpu_time();
    std::thread::sleep(Duration::from_secs(2));
    let used = daemon.cpu_time().saturating_sub(before);
    assert!(used <= Duration::from_millis(20), "{used:?} of CPU in 2 s");
    assert!(daemon.resident_kib() <= 32 << 10, "{} KiB", daemon.resident_kib());
}
