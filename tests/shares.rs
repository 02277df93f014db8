//! Tenants share a poller, and a disk's queues share the disk. What is compared is work done side by side.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use gangway_pmd::raw::{Connection, Queue};
use gangway_rig::{BlkClient, BlkRequest, Daemon, wait_until};
use rustix::process::Signal;
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::support::*;

const MIB: u32 = 1 << 20;

/// Fills each queue with 100 reads of so many MiB, into one buffer over and over.
fn offer_reads(daemon: &Daemon, name: &str, queues: usize, mib: usize) -> (Connection, Vec<Queue>) {
    let memory = guest_memory();
    let mut connection =
        Connection::open(&daemon.path(&format!("{name}.sock")), &[], &memory).unwrap();
    let [header, data, status] = [16, MIB, 1].map(|len| memory.allocate(len).unwrap());
    let input = [vec![data; mib], vec![status]].concat();
    let fill = |index| {
        let mut queue = connection.add_queue(index, 16384, 0).unwrap();
        (0..100).for_each(|_| _ = queue.ring.add(&[header], &input).unwrap());
        queue
    };
    let queues = (0..queues).map(fill).collect();
    (connection, queues)
}

fn start_all(daemon: &Daemon, guests: &mut [(Connection, Vec<Queue>)]) {
    daemon.process.signal(Signal::STOP);
    guests.iter_mut().flat_map(|(_, queues)| queues).for_each(|queue| queue.notify().unwrap());
    daemon.process.signal(Signal::CONT);
}

fn serve_sparse(directory: &Path, disks: &[&str]) -> Daemon {
    File::create(directory.join("sparse.img")).unwrap().set_len(1 << 30).unwrap();
    let flag = |keys| format!("--blk path=sparse.img,readonly=on,{keys} ");
    Daemon::start(Path::new(BINARY), directory, &disks.iter().map(flag).collect::<String>())
}

#[test]
fn tenants_get_time_by_weight_whatever_their_queues_requests_and_devices() {
    let directory = scratch_in("/dev/shm");
    let disks = [
        "socket=a.sock",
        "socket=b.sock,tenant=acme",
        "socket=c.sock,tenant=acme",
        "socket=d.sock",
    ];
    let daemon = serve_sparse(directory.path(), &disks);
    daemon.control("set", "d weight=3");
    let mut guests = [("a", 16, 16), ("b", 1, 32), ("c", 4, 16), ("d", 1, 128)]
        .map(|(name, queues, mib)| offer_reads(&daemon, name, queues, mib));
    start_all(&daemon, &mut guests);
    let mut times = Vec::new();
    wait_until("they have had some time", || {
        let report = daemon.report();
        times = report["tenants"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["poller_nanos"].as_f64().unwrap())
            .collect();
        report["devices"][3]["reads"].as_u64() >= Some(20)
    });
    let [a, acme, d] = times[..] else { panic!("{times:?}") };
    // A turn that loses its CPU is counted in full, and weighs in only in part.
    assert!((0.6..1.6).contains(&(acme / a)) && (2.0..4.5).contains(&(d / a)), "{times:?}");
    assert!(daemon.stats("").contains("POLLER TIME"));
}

#[test]
fn a_limit_lets_neither_a_huge_request_nor_many_queues_through() {
    let directory = scratch_in("/dev/shm");
    let daemon = serve_sparse(
        directory.path(),
        &["socket=a.sock,bandwidth=1K", "socket=b.sock,bandwidth=1K"],
    );
    let mut guests = [offer_reads(&daemon, "a", 1, 100), offer_reads(&daemon, "b", 16, 1)];
    start_all(&daemon, &mut guests);
    wait_until("all queues wait", || {
        daemon.counter("a", "throttled_nanos") > 0
            && daemon.counter("b", "throttled_nanos") > 8_000_000_000
    });
    assert_eq!(["a", "b"].map(|name| daemon.counter(name, "reads")), [0, 1]);
    daemon.control("set", "a --unset bandwidth");
    wait_until("it goes on", || daemon.counter("a", "reads") > 0);
}

#[test]
fn a_ports_limit_lets_no_frame_through_for_each_queue() {
    let host = Host::start("--net socket=a.sock,tx-rate=8bit --net socket=b.sock");
    let mut sender = Nic::without_buffers(&host, "a.sock", PLAIN, 8);
    let buffer = sender.stage(&frame(1, 2, 1000));
    for pair in &mut sender.pairs {
        pair.tx.ring.add(&[buffer], &[]).unwrap();
        pair.tx.notify().unwrap();
    }
    wait_until("they wait", || host.counter("a", "throttled_nanos") > 3_000_000_000);
    assert_eq!(host.counter("a", "tx_frames"), 1);
}

#[test]
fn latency_includes_the_wait_for_a_limit() {
    for store in ["path=disk.img", "null=1G"] {
        let host = Host::start(&format!("--blk socket=disk.sock,{store},iops=200"));
        let mut disk = Disk::connect(&host, "disk.sock");
        let read =
            |disk: &mut Disk| disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(512).0]);
        (0..32).for_each(|_| read(&mut disk));
        std::thread::scope(|scope| {
            let top = scope.spawn(|| host.control("top", "--once"));
            while !top.is_finished() {
                disk.finish();
                read(&mut disk);
            }
            let top = top.join().unwrap();
            let row: Vec<_> = top
                .lines()
                .find(|line| line.starts_with("disk "))
                .unwrap()
                .split_whitespace()
                .collect();
            assert!(row[10].ends_with("ms") && row[9] != "0%", "{top}");
        });
        // Each waits for the 31 before it, which take 155 ms. A slow client keeps fewer waiting.
        assert!(host.counter("disk", "latency_p99_nanos") > 100_000_000);
        assert!(host.counter("disk", "request_nanos") < host.counter("disk", "latency_nanos") / 2);
    }
}

#[test]
fn a_disks_queues_share_a_slow_store_evenly() {
    const SLOTS: usize = 4 * 250;
    let store = FakeStore::new(image());
    let host = Host::start(&format!("--blk socket=disk.sock,path={}", store.path().display()));
    store.contents().delay = Duration::from_micros(200);
    let mut client = BlkClient::connect(&host.path("disk.sock"), 4, SLOTS, 512);
    let read = BlkRequest::Read { offset: 0, parts: std::slice::from_ref(&(0..512)) };
    let (mut counts, mut done) = ([0; 4], Vec::new());
    // One queue after the other, so that the first can take all that it may.
    for queue in 0..4 {
        (queue..SLOTS).step_by(4).for_each(|slot| client.submit(slot, &read));
        client.poll(&mut done);
    }
    wait_until("it has done enough", || {
        client.poll(&mut done);
        for (slot, _) in done.drain(..) {
            counts[slot % 4] += 1;
            client.submit(slot, &read);
        }
        counts.iter().sum::<usize>() > 4000
    });
    assert!(counts.iter().all(|&count| count > 800), "{counts:?}");
    client.wait();
}

#[test]
fn a_flood_and_a_frame_of_many_segments_arrive_whole_over_several_turns() {
    let ports: String = (0..12).map(|number| format!(" --net socket={number}.sock")).collect();
    let host = Host::start(&format!("--net socket=a.sock{ports}"));
    let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
    let mut takers: Vec<_> =
        (0..12).map(|number| Nic::connect(&host, &format!("{number}.sock"), PLAIN)).collect();
    let flow = Flow { ipv6: false, port: 1 };
    for (size, count) in [(1000, 40), (200, 200)] {
        let header = Header { gso_size: size as u16, ..Header::large(flow) };
        sender.send_all(header, &[flow.partial_frame(0, 40)]);
        let segments: Vec<_> =
            (0..count).map(|at| flow.segment(at, at * size..(at + 1) * size, |_| ())).collect();
        for taker in &mut takers {
            assert!(std::iter::from_fn(|| taker.try_receive()).eq(segments.iter().cloned()));
        }
    }
    host.wait_for_counter("a", "tx_frames", 2);
}
