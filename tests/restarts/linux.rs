//! Linux under QEMU, with fio and a TCP stream running.

use std::time::Duration;

use gangway_rig::{Guest, GuestConfig, Network};

use crate::support::*;

fn survives(mode: &str, machine: &str) {
    let (network, store) = (Network::enter(), FakeStore::new(image()));
    network.ip("tuntap add tap0 mode tap");
    network.ip("link set tap0 up");
    network.configure("tap0");
    let mut host = Host::start(&format!(
        "--blk socket=disk.sock,path=disk.img,mode={mode} --blk socket=slow.sock,path={},mode={mode} \
         {PORT},mode={mode} --uplink tap=tap0",
        store.path().display()
    ));
    let config = GuestConfig { disks: &["disk.sock", "slow.sock"], machine, ..NET };
    let mut guest = Guest::boot(host.directory.path(), config);
    let load = GuestLoad::start(&mut guest);

    for round in 0..9 {
        std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
        match round % 3 {
            // An emulated guest is so slow that the daemon is mostly idle.
            0 => host.kill_during(store.stall()),
            1 => host.process.kill(),
            _ => assert!(host.process.terminate().success()),
        }
        host.start_again();
        load.assert_goes_on(&mut guest);
        assert!(round % 3 != 0 || host.process.log().contains(REPLAY));
        assert_no_faults(&host);
    }
    load.finish(&mut guest);
    assert!(
        host.counter("disk", "syncs") < host.counter("disk", "writes"),
        "the write cache stays on"
    );
}

#[test]
fn a_guest_with_split_rings_survives_a_daemon_that_listens() {
    survives("server", "");
}

#[test]
fn a_guest_with_packed_rings_survives_a_daemon_that_connects() {
    survives("client", "-global virtio-device.packed=on");
}
