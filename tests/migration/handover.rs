//! The image, the write cache and the MAC address go with the guest.

use std::io::Write;
use std::os::unix::net::UnixStream;

use gangway_rig::{Base, DiskLoad, command};
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_FLUSH};

use crate::support::*;

#[test]
fn the_image_is_flushed_and_its_lock_goes_to_whoever_runs_the_guest() {
    let store = FakeStore::new(image());
    let disk = format!("--blk socket=disk.sock,path={}", store.path().display());
    let (source, target) = (Host::start(&disk), Host::start(&format!("{disk},incoming=on")));
    let is_locked = || {
        !command("qemu-io", "-f raw -c length").arg(store.path()).output().unwrap().status.success()
    };
    let mut load = DiskLoad::connect(&source.path("disk.sock"), false, 0);
    load.run(100);

    // A guest that runs keeps its image.
    let mut early =
        gangway_pmd::raw::Connection::open(&target.path("disk.sock"), &[], &load.memory).unwrap();
    assert!(early.start(&load.queue, 0).is_err());
    target.wait_for_log("it is in use");
    let resize = format!("resize --control {} disk 1G", target.path("control.sock").display());
    assert_refused(target.directory.path(), &resize, "its guest runs elsewhere");

    // So does one that is paused, until it turns up elsewhere.
    for next in [&target, &source] {
        load.run(100);
        load.connection.stop(&load.queue).unwrap();
        assert!(is_locked());
        load.socket = next.path("disk.sock");
        // The connection stays, as after a migration.
        let _old_vmm = load.connection.frontend.clone();
        load.reconnect(Base::Used);
        assert!(store.contents().syncs > 0);
    }

    // To the target, back again, and a migration that fails.
    for next in [&target, &source, &source] {
        let _log = DirtyLog::start(&load.connection, &[&load.queue]);
        load.run(100);
        assert!(is_locked());
        load.connection.stop(&load.queue).unwrap();
        assert!(store.contents().is_durable() && !is_locked());
        load.socket = next.path("disk.sock");
        load.reconnect(Base::Used);
    }
    assert!(is_locked());
    load.assert_stored_in(&store.path());
}

#[test]
fn a_guest_that_has_run_elsewhere_has_no_write_cache_until_it_flushes() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    let mut disk = Disk::connect_with(
        &host,
        "disk.sock",
        &[VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_CONFIG_WCE],
        8,
        77,
    );
    for syncs in [1, 2] {
        disk.assert_works();
        host.wait_for_counter("disk", "syncs", syncs);
    }
    assert_eq!(disk.flush(), OK);
    disk.assert_works();
    host.wait_for_counter("disk", "reads", 3);
    assert_eq!(host.counter("disk", "syncs"), 3);
}

#[test]
fn a_fixed_address_is_reached_elsewhere_only_while_its_guest_is_away() {
    let host = Host::start(
        "--net socket=guest.sock,mac=02:00:00:00:00:01,incoming=on --net socket=friend.sock,mac=02:00:00:00:00:02 \
         --net socket=wire.sock",
    );
    let [mut friend, mut wire] =
        ["friend.sock", "wire.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let mut assert_is_away = |is_away: bool| {
        let (question, reply) = (frame(2, 1, 60), frame(1, 2, 60));
        friend.send(&question);
        wire.send(&reply);
        assert_eq!(
            [wire.try_receive(), friend.try_receive()],
            [question, reply].map(|it| is_away.then_some(it))
        );
    };
    assert_is_away(true);
    let mut guest = Nic::connect(&host, "guest.sock", PLAIN);
    let _log = DirtyLog::start(&guest.connection, &[]);
    for is_away in [false, true, false] {
        // cloud-hypervisor's way to stop.
        (0..2)
            .for_each(|queue| guest.connection.frontend.set_vring_enable(queue, !is_away).unwrap());
        assert_is_away(is_away);
    }
}

#[test]
fn a_vmm_can_announce_its_guests_address_and_no_other() {
    const SEND_RARP: u32 = 19;
    let host =
        Host::start("--net socket=guest.sock,mac=02:00:00:00:00:01,vlan=7 --net socket=wire.sock");
    let mut wire = Nic::connect(&host, "wire.sock", PLAIN);
    let mut vmm = UnixStream::connect(host.path("guest.sock")).unwrap();
    for station in [9, 1] {
        let header = [SEND_RARP, 1, 8].map(u32::to_ne_bytes);
        vmm.write_all(&[header.as_flattened(), &mac(station), &[0; 2]].concat()).unwrap();
    }
    let rarp = [
        &[0xff; 6][..],
        &mac(1),
        b"\x80\x35\0\x01\x08\0\x06\x04\0\x03",
        &mac(1),
        &[0; 4],
        &mac(1),
        &[0; 22],
    ];
    assert_eq!(wire.receive(), tagged(7, &rarp.concat()));
    assert_eq!(host.counter("guest", "tx_dropped_spoofed"), 1);
}
