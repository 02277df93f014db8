//! Boots a stock Debian guest on the daemon's disk and network, and shows what happened.
//! `make demo` runs this, with the daemon's path as the argument.

use std::fs::{self, File};
use std::io::{self, Write};
use std::time::Instant;

use gangway_rig::{Daemon, Guest, GuestConfig, HOST_V4, Network, accelerator};

const DISK_MIB: usize = 64;
const TRANSFER_MIB: usize = 32;

fn main() -> io::Result<()> {
    let binary =
        fs::canonicalize(std::env::args().nth(1).ok_or(io::Error::other("usage: demo GANGWAY"))?)?;
    let directory = tempfile::tempdir()?;
    let network = Network::enter();

    let accelerator = step("Trying whether KVM boots a guest", accelerator);
    File::create(directory.path().join("disk.img"))?.set_len((DISK_MIB << 20) as u64)?;
    let mut daemon = step("Starting gangway in a network namespace of its own", || {
        let devices = "--blk socket=disk.sock,path=disk.img --uplink tap=tap0 \
                       --net socket=net.sock,mac=52:54:00:00:00:02";
        Daemon::start(&binary, directory.path(), devices)
    });
    network.configure("tap0");

    let mut guest = step(
        &format!("Booting Debian on {accelerator}, with iommu_platform=on and swiotlb=force"),
        || {
            let config = GuestConfig {
                number: 2,
                disks: &["disk.sock"],
                net: Some("net.sock"),
                ..GuestConfig::BARE
            };
            Guest::boot(directory.path(), config)
        },
    );
    step(&format!("Writing {DISK_MIB} MiB with fio, and verifying it"), || {
        guest.verify_disk("vda", DISK_MIB)
    });
    step(&format!("Sending {TRANSFER_MIB} MiB each way over TCP, and comparing SHA-256"), || {
        network.download(&mut guest, HOST_V4, TRANSFER_MIB << 20);
        network.upload(&mut guest, HOST_V4, TRANSFER_MIB << 20);
    });
    step(&format!("Downloading {TRANSFER_MIB} MiB again, in wire-sized segments"), || {
        network.forbid_large_frames("tap0");
        network.download(&mut guest, HOST_V4, TRANSFER_MIB << 20);
    });

    print_table(&daemon);
    let (kernel, bounced) = (guest.run("uname -r"), mib(guest.bounced_bytes()));
    println!("\nLinux {kernel} bounced {bounced} through swiotlb, as a confidential VM would.");
    if accelerator == "tcg" {
        println!("The guest was emulated, so the times say nothing about speed.");
    }
    println!();

    step("Cleaning up", || {
        drop(guest);
        assert!(daemon.process.terminate().success(), "the daemon did not stop cleanly");
        directory.close()
    })
}

fn step<T>(what: &str, action: impl FnOnce() -> T) -> T {
    print!("{what} ... ");
    io::stdout().flush().expect("standard output is closed");
    let start = Instant::now();
    let result = action();
    println!("done in {:.1} s", start.elapsed().as_secs_f64());
    result
}

fn print_table(daemon: &Daemon) {
    let disk = |counter| daemon.counter("disk", counter);
    let net = |counter| daemon.counter("net", counter);
    let row = |what: &str, disk: &dyn std::fmt::Display, net: &dyn std::fmt::Display| {
        println!("{what:<20}{disk:>12}{net:>12}")
    };
    println!();
    row("", &"disk", &"net");
    row("bytes to the guest", &mib(disk("read_bytes")), &mib(net("rx_bytes")));
    row("bytes from it", &mib(disk("written_bytes")), &mib(net("tx_bytes")));
    row(
        "requests or frames",
        &(disk("reads") + disk("writes") + disk("flushes")),
        &(net("rx_frames") + net("tx_frames")),
    );
    row("frames read in place", &"-", &net("read_in_place"));
    row("segments merged", &"-", &net("merged_segments"));
    row("  in place", &"-", &net("merged_in_place"));
    row("  into frames", &"-", &net("merged_frames"));
    row("kicks", &disk("kicks"), &net("kicks"));
    row("interrupts", &disk("interrupts"), &net("interrupts"));
}

fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
