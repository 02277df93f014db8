//! Pollers spin while there is work, and sleep when there is none.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use gangway_rig::{Daemon, PATIENCE, usable_cpus};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::support::*;

#[test]
fn three_idle_devices_cost_next_to_nothing() {
    let host =
        Host::start("--blk socket=disk.sock,path=disk.img --net socket=a.sock --net socket=b.sock");
    let mut disk = Disk::connect(&host, "disk.sock");
    let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
    // A frame that waits for buffers is no reason to spin either.
    let _stalled = Nic::without_buffers(&host, "b.sock", OFFLOADS, 2);
    sender.send(&frame(1, 2, 60));
    disk.assert_works();
    assert_idle(&host);
    disk.assert_works();
}

#[test]
fn no_wake_up_is_lost_at_the_edge_between_polling_and_sleep() {
    const REQUESTS: u64 = 10_000;
    let host = Host::start(
        "--max-spin 200us --blk socket=events.sock,null=1M --blk socket=flags.sock,null=1M",
    );
    for (name, features) in [("events", DISK_FEATURES), ("flags", &[])] {
        let mut disk = Disk::connect_with(&host, &format!("{name}.sock"), features, 4, 60_000);
        for _ in 0..REQUESTS {
            let until = Instant::now() + Duration::from_nanos(fastrand::u64(150_000..220_000));
            while Instant::now() < until {}
            assert_eq!(disk.request(VIRTIO_BLK_T_IN, 0, &[], &[]).0, OK);
        }
        assert!(host.counter(name, "kicks") > 0, "the poller never slept");
    }
}

/// Each queue is parked on its own, so many together pass that edge far more often than one.
#[test]
fn nor_in_two_million_requests_on_many_queues() {
    let host = Host::start("--max-spin 200us --blk socket=disk.sock,null=1M");
    let mut disk = Disk::connect(&host, "disk.sock");
    let (header, status) = (disk.header(VIRTIO_BLK_T_IN, 0), disk.data.split_at(1).0);
    // Each with the time of its next request, or of the one that it is waiting for.
    let mut queues: Vec<_> = (1..=64)
        .map(|index| (disk.connection.add_queue(index, 2, 0).unwrap(), Instant::now()))
        .collect();
    let mut left = 2_000_000u32;
    while left > 0 {
        for (queue, time) in &mut queues {
            let now = Instant::now();
            if queue.ring.pop().unwrap().is_some() {
                *time = now + Duration::from_nanos(fastrand::u64(120_000..240_000));
                left = left.saturating_sub(1);
            } else if queue.ring.free_descriptors() > 0 && now >= *time {
                queue.ring.add(&[header], &[status]).unwrap();
                queue.notify().unwrap();
            }
            assert!(now < *time + PATIENCE, "a request was lost");
        }
    }
    for (queue, _) in queues.iter_mut().filter(|(queue, _)| queue.ring.free_descriptors() == 0) {
        assert!(queue.wait(PATIENCE).unwrap().is_some(), "a request was lost");
    }
    assert!(host.counter("disk", "kicks") > 1000, "the queues were seldom parked");
}

#[test]
fn a_busy_queue_needs_few_kicks_and_a_polling_driver_gets_no_interrupts() {
    const REQUESTS: u64 = 20_000;
    let host = Host::start(
        "--blk socket=events.sock,path=disk.img,direct=off,readonly=on \
         --blk socket=flags.sock,path=disk.img,direct=off,readonly=on",
    );
    for (name, features) in [("events", DISK_FEATURES), ("flags", &[])] {
        let mut disk = Disk::connect_with(&host, &format!("{name}.sock"), features, 32768, 0);
        disk.queue.ring.suppress_interrupts();
        // With thousands of requests waiting, the poller cannot go idle, however it is scheduled.
        let (header, reply) = (disk.header(VIRTIO_BLK_T_IN, 0), disk.data.split_at(65537).0);
        let mut kicks_wanted = 0;
        for number in 0..REQUESTS {
            while disk.queue.ring.free_descriptors() < 2 {
                disk.queue.ring.pop().unwrap();
            }
            disk.queue.ring.add(&[header], &[reply]).unwrap();
            if number == 16_000 {
                disk.queue.notify().unwrap();
                gangway_rig::wait_until("the poller is awake", || {
                    disk.queue.ring.pop().unwrap().is_some()
                });
            } else if number > 16_000 && disk.queue.ring.publish() {
                disk.queue.kick().unwrap();
                kicks_wanted += 1;
            }
        }
        host.wait_for_counter(name, "reads", REQUESTS);
        assert!(kicks_wanted < 40, "{kicks_wanted} kicks for 4,000 requests");
        assert_eq!(host.counter(name, "interrupts"), 0);
    }
}

#[test]
fn each_poller_is_pinned_and_all_serve_queues() {
    let cpus: Vec<String> = usable_cpus().iter().take(2).map(usize::to_string).collect();
    let host = Host::start(&format!(
        "--poll-cpus {} --blk socket=disk.sock,path=disk.img",
        cpus.join(",")
    ));
    let mut disk = Disk::connect(&host, "disk.sock");
    let mut other_queue = disk.connection.add_queue(1, 8, 0).unwrap();
    for cpu in &cpus {
        let poller = host.threads_named(&format!("poller-{cpu}")).remove(0);
        let status = fs::read_to_string(poller.join("status")).unwrap();
        assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");

        let bytes_read = || fs::read_to_string(poller.join("io")).unwrap();
        let before = bytes_read();
        // A poller reads the kick file of each queue that it owns.
        gangway_rig::wait_until("the poller serves a queue", || {
            std::mem::swap(&mut disk.queue, &mut other_queue);
            disk.queue.kick().unwrap();
            disk.assert_works();
            bytes_read() != before
        });
    }
}

#[test]
fn the_daemon_works_when_confined_to_one_cpu() {
    let directory = scratch();
    let devices =
        "--blk socket=disk.sock,path=disk.img,direct=off --net socket=a.sock --net socket=b.sock";
    let daemon = Daemon::start_on(usable_cpus()[0], Path::new(BINARY), directory.path(), devices);
    Disk::connect(&daemon, "disk.sock").assert_works();
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&daemon, socket, PLAIN));
    let sent = frame(1, 2, 60);
    sender.send(&sent);
    assert_eq!(receiver.receive(), sent);
}
