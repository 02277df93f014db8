//! VMMs come, go, stop their queues and change their memory.

use std::os::unix::net::UnixListener;

use gangway_pmd::raw::SharedMemory;
use gangway_rig::{Guest, GuestConfig, Monitor, wait_until};
use serde_json::json;
use vhost::VhostBackend;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::support::*;

const DISK: &str = "--blk socket=disk.sock,path=disk.img";

fn submit_reads(disk: &mut Disk, count: usize) {
    (0..count).for_each(|_| disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(65536).0]));
}

#[test]
fn a_second_vmm_waits_its_turn() {
    let host = Host::with_neighbour(DISK);
    let mut first = Disk::connect(&host, "disk.sock");
    let second = Frontend::connect(host.path("disk.sock"), 1).unwrap();
    let waiting = std::thread::spawn(move || second.get_features());
    (0..100).for_each(|_| first.assert_works());
    assert!(!waiting.is_finished());
    drop(first);
    assert!(waiting.join().unwrap().is_ok());
}

#[test]
fn a_stop_finishes_what_was_taken_and_a_restart_does_the_rest_across_the_wrap() {
    let host = Host::with_neighbour(DISK);
    let mut position = 65300u16;
    let mut disk = Disk::connect_with(&host, "disk.sock", DISK_FEATURES, 128, position);
    for _ in 0..20 {
        submit_reads(&mut disk, 40);
        let base = disk.connection.stop(&disk.queue).unwrap();
        let finished = std::iter::from_fn(|| disk.queue.ring.pop().unwrap()).count();
        assert_eq!(base, position.wrapping_add(finished as u16));
        disk.connection.start(&disk.queue, base).unwrap();
        (finished..40).for_each(|_| assert_eq!(disk.finish().1, 65537));
        position = position.wrapping_add(40);
    }
    assert_eq!(disk.connection.stop(&disk.queue).unwrap(), position);
}

#[test]
fn a_reset_starts_from_a_fresh_ring_of_another_size() {
    let host = Host::with_neighbour(DISK);
    let mut disk = Disk::connect_with(&host, "disk.sock", DISK_FEATURES, 16, 0);
    for size in [256, 4, 1024] {
        (0..21).for_each(|_| disk.assert_works());
        assert_eq!(disk.connection.stop(&disk.queue).unwrap(), 42);
        disk.queue = disk.connection.add_queue(0, size, 0).unwrap();
    }
}

#[test]
fn a_disabled_queue_keeps_its_requests_for_later() {
    let host = Host::with_neighbour(&format!("{DISK} --blk socket=clock.sock,null=1M"));
    let mut disk = Disk::connect(&host, "disk.sock");
    disk.connection.frontend.set_vring_enable(0, false).unwrap();
    submit_reads(&mut disk, 1);
    let mut clock = Disk::connect(&host, "clock.sock");
    (0..1000).for_each(|_| assert!(clock.read(0, 512).is_ok()));
    assert_eq!(disk.queue.ring.pop().unwrap(), None);
    disk.connection.frontend.set_vring_enable(0, true).unwrap();
    assert_eq!(disk.finish(), (OK, 65537));
}

#[test]
fn memory_changes_under_load_lose_no_request() {
    let host = Host::with_neighbour(DISK);
    let mut disk = Disk::connect(&host, "disk.sock");
    let start_of_image = image()[..512].to_vec();
    for round in 0..50 {
        let extra = SharedMemory::new(0, 1 << 20).unwrap();
        let regions = [&disk.memory, &extra].map(|memory| memory.describe());
        submit_reads(&mut disk, 30);
        if round % 2 == 0 {
            disk.connection.frontend.set_mem_table(&regions).unwrap();
        } else {
            disk.connection.frontend.add_mem_region(&regions[1]).unwrap();
        }
        (0..30).for_each(|_| assert_eq!(disk.finish().1, 65537));
        assert_eq!(disk.request(VIRTIO_BLK_T_IN, 0, &[], &[extra.allocate(512).unwrap()]).0, OK);
        assert_eq!(read(&extra, 0, 512), start_of_image);
        disk.connection.frontend.remove_mem_region(&regions[1]).unwrap();
    }
}

#[test]
fn frames_wait_while_the_region_with_the_rings_is_away() {
    let host = Host::with_neighbour("--net socket=a.sock --net socket=b.sock");
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let (region, sent) = (receiver.memory.describe(), frame(1, 2, 500));
    receiver.connection.frontend.remove_mem_region(&region).unwrap();
    sender.send(&sent);
    assert_eq!(receiver.try_receive(), None);
    receiver.connection.frontend.add_mem_region(&region).unwrap();
    assert_eq!(receiver.receive(), sent);
}

#[test]
fn in_client_mode_the_daemon_waits_for_the_vmm_and_comes_back() {
    let host = Host::with_neighbour("--net socket=vmm.sock,mode=client");
    host.wait_for_log("waiting for a VMM");
    let listener = UnixListener::bind(host.path("vmm.sock")).unwrap();
    for _ in 0..2 {
        let frontend = Frontend::from_stream(listener.accept().unwrap().0, 2);
        assert_ne!(frontend.get_features().unwrap() & 1 << 33, 0);
    }
}

#[test]
fn a_busy_linux_guest_is_paused_and_gains_and_loses_memory() {
    let (_network, host) = with_uplink(&format!("{DISK} {PORT}"));
    let machine = format!("{} -m slots=2,maxmem=2G", Monitor::ARGUMENTS);
    let parameters = "memhp_default_state=online_movable";
    let mut guest = Guest::boot(
        host.directory.path(),
        GuestConfig { disks: &["disk.sock"], machine: &machine, parameters, ..NET },
    );
    let (mut monitor, load) =
        (Monitor::connect(host.directory.path()), GuestLoad::start(&mut guest));
    let backend = json!({ "qom-type": "memory-backend-memfd", "id": "more", "size": 128 << 20, "share": true });
    monitor.execute("object-add", backend);
    let (mappings, total) = (host.holdings()[2], "grep MemTotal /proc/meminfo");
    let at_start = guest.run(total);
    monitor.execute("device_add", json!({ "driver": "pc-dimm", "id": "dimm", "memdev": "more" }));
    wait_until("both devices and the guest have it", || {
        host.holdings()[2] == mappings + 2 && guest.run(total) != at_start
    });
    load.assert_goes_on(&mut guest);
    monitor.execute("stop", json!({}));
    monitor.execute("cont", json!({}));
    load.assert_goes_on(&mut guest);
    monitor.execute("device_del", json!({ "id": "dimm" }));
    wait_until("it is gone", || host.holdings()[2] == mappings);
    load.finish(&mut guest);
    assert_no_faults(&host);
}
