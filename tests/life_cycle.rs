//! VMMs come, go, stop their queues and change their memory.

use std::fs;
use std::os::unix::net::UnixListener;

use gangway_pmd::SharedMemory;
use gangway_rig::wait_until;
use vhost::VhostBackend;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::support::*;

const DISK: &str = "--blk socket=disk.sock,path=disk.img";

fn submit_reads(disk: &mut Disk, count: usize) {
    (0..count).for_each(|_| disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(65536).0]));
}

#[test]
fn vmms_that_leave_in_the_middle_of_io_leave_nothing_behind() {
    let host = Host::start(&format!("{DISK} --net socket=net.sock"));
    let holdings = || {
        let session_threads = host.threads_named("session").len();
        let mappings = fs::read_to_string(host.proc("maps")).unwrap().matches("memfd:").count();
        (fs::read_dir(host.proc("fd")).unwrap().count(), session_threads, mappings)
    };
    let at_start = holdings();
    for _ in 0..200 {
        let mut disk = Disk::connect(&host, "disk.sock");
        let mut nic = Nic::connect(&host, "net.sock", OFFLOADS);
        nic.send(&frame(1, 2, 60));
        submit_reads(&mut disk, 30);
        assert!(holdings().2 >= 2);
    }
    wait_until("files, threads and mappings are back where they began", || holdings() == at_start);
    Disk::connect(&host, "disk.sock").assert_works();
}

#[test]
fn a_second_vmm_waits_its_turn() {
    let host = Host::start(DISK);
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
    let host = Host::start(DISK);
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
    let host = Host::start(DISK);
    let mut disk = Disk::connect_with(&host, "disk.sock", DISK_FEATURES, 16, 0);
    for size in [256, 4, 1024] {
        (0..21).for_each(|_| disk.assert_works());
        assert_eq!(disk.connection.stop(&disk.queue).unwrap(), 42);
        disk.queue = disk.connection.add_queue(0, size, 0).unwrap();
    }
}

#[test]
fn a_disabled_queue_keeps_its_requests_for_later() {
    let host = Host::start(&format!("{DISK} --blk socket=clock.sock,null=1M"));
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
    let host = Host::start(DISK);
    let mut disk = Disk::connect(&host, "disk.sock");
    let start_of_image = image()[..512].to_vec();
    for round in 0..50 {
        let extra = SharedMemory::new(0, 1 << 20).unwrap();
        let regions = [&disk.memory, &extra].map(|memory| memory.describe().unwrap());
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
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let (region, sent) = (receiver.memory.describe().unwrap(), frame(1, 2, 500));
    receiver.connection.frontend.remove_mem_region(&region).unwrap();
    sender.send(&sent);
    assert_eq!(receiver.try_receive(), None);
    receiver.connection.frontend.add_mem_region(&region).unwrap();
    assert_eq!(receiver.receive(), sent);
}

#[test]
fn in_client_mode_the_daemon_waits_for_the_vmm_and_comes_back() {
    let host = Host::start("--net socket=vmm.sock,mode=client");
    host.wait_for_log("waiting for a VMM");
    let listener = UnixListener::bind(host.path("vmm.sock")).unwrap();
    for _ in 0..2 {
        let frontend = Frontend::from_stream(listener.accept().unwrap().0, 2);
        assert_ne!(frontend.get_features().unwrap() & 1 << 33, 0);
    }
}
