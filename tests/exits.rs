//! Interrupt moderation, and a stock guest that polls. How much either saves is a benchmark's to say.

use std::fs;
use std::io::{Read, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gangway_rig::{Guest, GuestConfig, HOST_V4, Network, serve_once, wait_until};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;

use crate::support::*;

/// The interrupts that a new queue gets at once, before its first hold.
const WATCH: u64 = 32;
/// A hold waits for four of the usual gaps.
const PACE: Duration = Duration::from_millis(60);

fn pass_the_watch(mut exchange: impl FnMut(u64)) {
    for count in 1..=WATCH {
        sleep(PACE);
        exchange(count);
    }
}

#[test]
fn a_poller_sleeps_behind_a_backlog_and_still_needs_no_kick() {
    let store = FakeStore::new(image());
    let (path, cpu) = (store.path(), gangway_rig::usable_cpus()[0]);
    let host = Host::start(&format!(
        "--blk socket=disk.sock,path={} --poll-cpus {cpu} --spin 5s",
        path.display()
    ));
    let poller = host.threads_named(&format!("poller-{cpu}")).remove(0);
    let status = || fs::read_to_string(poller.join("status")).unwrap();
    let sleeps = || {
        let count = |line: &str| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok();
        status().lines().find_map(count).unwrap()
    };
    // Until then, the poller spins for the switches.
    sleep(Duration::from_secs(5));
    wait_until("all is parked", || status().contains("S (sleeping)"));

    let (mut disk, stall) = (Disk::connect(&host, "disk.sock"), store.stall());
    let (data, serial) = disk.data.split_at(1 << 20);
    disk.submit(VIRTIO_BLK_T_IN, 4096, &[], &[data]);
    stall.wait_for_a_call();
    let before: u64 = sleeps();
    wait_until("the poller sleeps", || sleeps() > before + 20);
    let kicks = host.counter("disk", "kicks");
    assert_eq!(disk.request(VIRTIO_BLK_T_GET_ID, 0, &[], &[serial.split_at(20).0]).0, OK);
    assert_eq!(host.counter("disk", "kicks"), kicks);
    drop(stall);
    assert_eq!(disk.finish(), (OK, data.len + 1));
}

#[test]
fn a_held_interrupt_comes_by_itself_or_at_a_stop_and_not_once_the_driver_polls() {
    let cases = [
        (DISK_FEATURES.to_vec(), "time"),
        (DISK_FEATURES.to_vec(), "stop"),
        (DISK_FEATURES.to_vec(), "poll"),
        (vec![], "poll"),
        ([DISK_FEATURES, &[VIRTIO_F_RING_PACKED]].concat(), "time"),
        ([DISK_FEATURES, &[VIRTIO_F_RING_PACKED]].concat(), "poll"),
    ];
    for (features, ending) in cases {
        let host = Host::start("--blk socket=disk.sock,null=1M,interrupt-delay=0us");
        let mut disk = Disk::connect_with(&host, "disk.sock", &features, 64, 0);
        let request = |disk: &mut Disk| {
            assert!(disk.queue.ring.request_interrupt());
            disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[]);
            wait_until("it completes", || disk.queue.ring.pop().unwrap().is_some());
        };
        host.control("set", "disk interrupt-delay=1s");
        pass_the_watch(|count| {
            request(&mut disk);
            // It is counted after the daemon has decided.
            host.wait_for_counter("disk", "reads", count);
            assert_eq!(host.counter("disk", "interrupts"), count);
        });
        let start = Instant::now();
        request(&mut disk);
        match ending {
            "stop" => drop(disk.connection.stop(&disk.queue).unwrap()),
            "poll" => {
                disk.queue.ring.request_interrupt();
                features.is_empty().then(|| disk.queue.ring.suppress_interrupts());
                sleep(Duration::from_millis(1200));
            }
            _ => {
                host.wait_for_counter("disk", "interrupts", WATCH + 1);
                assert!(start.elapsed() >= 3 * PACE);
            }
        }
        assert_eq!(
            host.counter("disk", "interrupts"),
            WATCH + u64::from(ending != "poll"),
            "{ending}"
        );
    }
}

#[test]
fn both_queues_of_a_port_hold_an_interrupt_and_send_it_from_their_sleep() {
    let host = Host::start(
        "--net socket=a.sock,interrupt-delay=1s --net socket=b.sock,interrupt-delay=1s",
    );
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let staged = sender.stage(&frame(1, 2, 60));
    let mut exchange = |count| {
        assert!(sender.tx.ring.request_interrupt() && receiver.rx.ring.request_interrupt());
        let start = Instant::now();
        sender.offer([staged]);
        let times = ["a", "b"].map(|port| {
            host.wait_for_counter(port, "interrupts", count);
            start.elapsed()
        });
        assert!(sender.tx.ring.pop().unwrap().is_some() && receiver.discard() == 1);
        times
    };
    pass_the_watch(|count| _ = exchange(count));
    assert!(exchange(WATCH + 1).iter().all(|&time| time >= 3 * PACE));
}

#[test]
fn the_poller_learns_to_sit_out_pauses_below_its_cap() {
    for (cap, kicks) in [("1min", 0..=10), ("200us", 45..=51)] {
        let host = Host::start(&format!("--max-spin {cap} --blk socket=disk.sock,null=1M"));
        let mut disk = Disk::connect(&host, "disk.sock");
        for _ in 0..50 {
            sleep(Duration::from_millis(40));
            assert_eq!(disk.request(VIRTIO_BLK_T_IN, 0, &[], &[]).0, OK);
        }
        assert!(kicks.contains(&host.counter("disk", "kicks")), "{}", host.stats(""));
    }
}

#[test]
fn a_stock_guest_that_polls_needs_hardly_a_kick_or_an_interrupt() {
    const EXCHANGES: usize = 2000;
    let network = Network::enter();
    let host = Host::start(&format!(
        "{ALWAYS_POLL} --blk socket=disk.sock,path=disk.img --net socket=net.sock --uplink tap=tap0"
    ));
    network.configure("tap0");
    let config = GuestConfig { disks: &["disk.sock"], net: Some("net.sock"), ..GuestConfig::BARE };
    let mut guest = Guest::boot(host.directory.path(), config);
    let exits = |device| host.counter(device, "kicks") + host.counter(device, "interrupts");

    guest.use_poll_queues();
    let before = exits("disk");
    guest.run(
        "fio --name=poll --filename=/dev/vda --ioengine=io_uring --hipri --direct=1 --iodepth=8 \
         --rw=randwrite --verify=crc32c --verify_state_save=0 --output-format=terse",
    );
    assert_eq!(host.counter("disk", "writes"), 2048);
    assert!(exits("disk") - before < 10, "{}", host.stats(""));

    let (address, server) = serve_once(HOST_V4, |mut stream| {
        let mut message = [0; 64];
        (0..EXCHANGES).try_for_each(|_| {
            stream.read_exact(&mut message).and_then(|()| stream.write_all(&message))
        })
    });
    guest.use_busy_polling();
    let before = exits("net");
    guest.run(&format!(
        "fio --name=ping --ioengine=net --protocol=tcp --hostname={HOST_V4} --port={} --nodelay=1 --pingpong=1 \
         --rw=write --bs=64 --size={} --output-format=terse",
        address.port(),
        64 * EXCHANGES
    ));
    server.join().unwrap().unwrap();
    // Linux asks for interrupts for a moment in each poll, which a busy host can stretch.
    assert!(exits("net") - before <= EXCHANGES as u64 / 10, "{}", host.stats(""));
}
