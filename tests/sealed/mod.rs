//! Sealed disks, in Debian's stock kernel over gangway, and on the host.

mod attacks;
mod commands;
mod package;
mod workloads;

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use gangway_rig::{Guest, GuestConfig, HOST_V4, Network, Process, command, run};

use crate::support::*;

const STORE_LEN: u64 = 128 << 20;
const DEVICE: &str = "/dev/gangway/data";
const OPEN: &str = "gangway-guest disk open /dev/vdb data --key /tmp/key";
const CLOSE: &str = "gangway-guest disk close data";

/// A host with a store and a port for each of the guests 2 and 3, and a witness's key.
struct Lab {
    host: Host,
    witness_address: String,
    _network: Network,
}

impl Lab {
    fn new() -> Self {
        let (network, directory) = (Network::enter(), scratch());
        pack_tool(directory.path());
        let mut devices = format!("{TOOL_DISK} --uplink tap=tap0");
        for number in [2, 3] {
            File::create(directory.path().join(format!("{number}.img")))
                .unwrap()
                .set_len(STORE_LEN)
                .unwrap();
            devices += &format!(
                " --blk socket=store{number}.sock,path={number}.img,direct=off \
                  --net socket=net{number}.sock,mac=52:54:00:00:00:0{number}"
            );
        }
        let host = Host::start_in(
            directory,
            &format!("{devices} --blk socket=tool3.sock,path=tool.img,lock=off"),
        );
        network.configure("tap0");
        network.ip("link set lo up");
        let witness_address = run(&mut witness(&host, &format!("init {HOST_V4}")));
        Self { host, witness_address, _network: network }
    }

    fn start_witness(&self) -> Process {
        let serve = witness(&self.host, &format!("serve --listen {HOST_V4}:7461"));
        let mut process = Process::spawn(serve, self.host.directory.path(), "witness");
        process.wait_until_ready(|_| TcpStream::connect((HOST_V4, 7461)).is_ok());
        process
    }

    /// The store is /dev/vdb.
    fn boot(&self, number: u8, config: GuestConfig) -> Guest {
        let (store, net) = (format!("store{number}.sock"), format!("net{number}.sock"));
        let disks = &[if number == 2 { "tool.sock" } else { "tool3.sock" }, &store];
        let mut guest = Guest::boot(
            self.host.directory.path(),
            GuestConfig { number, disks, net: Some(&net), ..config },
        );
        unpack_tool(&mut guest);
        guest
    }

    fn store(&self) -> Vec<u8> {
        fs::read(self.host.path("2.img")).unwrap()
    }

    fn set_store(&self, number: u8, bytes: &[u8]) {
        File::options()
            .write(true)
            .open(self.host.path(&format!("{number}.img")))
            .unwrap()
            .write_all(bytes)
            .unwrap();
    }
}

fn witness(host: &Host, line: &str) -> std::process::Command {
    let mut witness = command(Path::new(BINARY).with_file_name("gangway-witness"), line);
    witness.arg("--state").arg(host.path("witness"));
    witness
}

/// Returns a line that gives another boot the same key file.
fn format(guest: &mut Guest, flags: &str) -> String {
    guest.run(&format!("gangway-guest disk format /dev/vdb --key /tmp/key {flags}"));
    format!("echo '{}' >/tmp/key", guest.run("tr -d '\\n' </tmp/key"))
}

/// The line that writes a word to a block, and flushes it.
fn put(device: &str, block: usize, word: &str) -> String {
    format!("echo {word} | dd of={device} bs=4096 seek={block} conv=sync,fsync oflag=direct")
}

fn get(device: &str, block: usize) -> String {
    format!("dd if={device} bs=4096 skip={block} count=1 iflag=direct 2>/dev/null | tr -d '\\0'")
}

#[track_caller]
fn assert_fails(guest: &mut Guest, line: &str, cause: &str) {
    let output = guest.run(&format!("! ({line})"));
    assert!(output.contains(cause), "{output}");
}
