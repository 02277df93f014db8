//! VMMs come and go in every way, and the daemon ends up with what it began with.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gangway_pmd::raw::SharedMemory;
use gangway_rig::{Base, DiskLoad, Network, wait_until};
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;

use crate::support::*;

/// What the allocator may keep beyond its state after the warm-up.
const SLACK_KIB: u64 = 2048;

/// Leaves in the middle of I/O.
fn visit_disk(host: &Host) {
    let mut load = DiskLoad::connect(&host.path("disk.sock"), fastrand::bool(), fastrand::u16(..));
    load.run(fastrand::usize(..20));
    match fastrand::u8(..5) {
        0 => _ = DirtyLog::start(&load.connection, &[&load.queue]),
        1 => {
            let extra = SharedMemory::new(0, 1 << 20).unwrap();
            load.connection.frontend.add_mem_region(&extra.describe()).unwrap();
        }
        2 => {
            load.connection.stop(&load.queue).unwrap();
            load.reconnect(Base::Other);
        }
        _ => {}
    }
    load.run(2);
    if fastrand::u8(..8) == 0 {
        load.memory.file().set_len(0).unwrap();
    }
}

/// Leaves with frames held and waiting.
fn visit_ports(host: &Host) {
    let ring: &[u32] = if fastrand::bool() { &[VIRTIO_F_RING_PACKED] } else { &[] };
    let mut sender = Nic::connect(host, "a.sock", &[OFFLOADS, ring].concat());
    let mut receiver = Nic::without_buffers(host, "b.sock", OFFLOADS, fastrand::usize(1..4));
    let flow = Flow { ipv6: fastrand::bool(), port: fastrand::u16(..) };
    sender.send_all(Header::default(), &flow.segments(40));
    receiver.post(32, 2048);
    receiver.receive_with_header();
}

fn visit_rudely(host: &Host) {
    let mut stream =
        UnixStream::connect(host.path(if fastrand::bool() { "disk.sock" } else { "a.sock" }))
            .unwrap();
    stream
        .write_all(&[8, 0, 0, 0, 1, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0][..fastrand::usize(..=16)])
        .unwrap();
}

/// Each round makes four connections or more.
fn leaves_nothing_behind(is_done: impl Fn(usize) -> bool) {
    let _network = Network::enter();
    let host = Host::with_neighbour(&format!(
        "--blk socket=disk.sock,path=disk.img --net socket=a.sock --net socket=b.sock --uplink tap=tap0{}",
        two_pollers()
    ));
    let round =
        || [visit_disk, visit_ports, visit_rudely].into_iter().for_each(|visit| visit(&host));
    let at_start = host.holdings();
    let settle = || {
        wait_until("files, threads and mappings are back where they began", || {
            host.holdings() == at_start
        });
        // The daemon gives back free pages a moment after a VMM has left.
        std::thread::sleep(Duration::from_secs(1));
        host.private_kib()
    };
    (0..50).for_each(|_| round());
    let warm_kib = settle();
    let rounds = (0..).take_while(|&count| !is_done(count)).map(|_| round()).count();
    let final_kib = settle();
    println!(
        "{rounds} rounds: {at_start:?} files, threads and mappings; {warm_kib} KiB, then {final_kib}"
    );
    assert!(final_kib <= warm_kib + SLACK_KIB);
    assert!(host.counter("b", "merged_segments") > 0);
    Disk::connect(&host, "disk.sock").assert_works();
}

#[test]
fn a_thousand_connections_leave_nothing_behind() {
    leaves_nothing_behind(|rounds| rounds == 250);
}

#[test]
#[ignore = "takes ten minutes: `make soak`"]
fn nor_do_ten_minutes_of_them() {
    let start = Instant::now();
    leaves_nothing_behind(|_| start.elapsed() > Duration::from_secs(600));
}
