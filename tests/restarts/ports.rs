//! Ports carry on from what their rings show, whatever base the VMM sends.

use std::time::Duration;

use gangway_rig::Network;
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};

use super::flood::{FRAMES_IN_RING, Receiver, Sender};
use super::for_a_random_while;
use crate::support::*;

/// The most frames that the daemon forwards before it gives their buffers back.
const BATCH: usize = 32;

#[test]
fn every_kind_of_ring_survives_kills_in_a_flood() {
    for ring in [
        &[][..],
        &[VIRTIO_F_IN_ORDER],
        &[VIRTIO_F_RING_PACKED],
        &[VIRTIO_F_RING_PACKED, VIRTIO_F_IN_ORDER],
    ] {
        let (mut host, sockets) =
            (Host::start("--net socket=a.sock --net socket=b.sock"), ["a.sock", "b.sock"]);
        let features = [PLAIN, ring].concat();
        let mut sender = Sender::new(Nic::connect(&host, sockets[0], &features));
        let nic = Nic::without_buffers(&host, sockets[1], &features, 1);
        let mut receiver = Receiver::new(nic);
        for kill in 0..125 {
            // Frames for which the receiver has no room wait in the daemon, and die with it.
            let may_lose = kill % 2 == 1;
            let lead = if may_lose { 4 * FRAMES_IN_RING } else { FRAMES_IN_RING };
            for_a_random_while(|| {
                receiver.collect();
                sender.send_up_to(receiver.next + lead);
            });
            // A poller that shares our CPU gets to the flood only while we sleep.
            if fastrand::bool() {
                std::thread::sleep(Duration::from_micros(fastrand::u64(..50)));
            }
            host.process.kill();
            assert!(!host.process.log().contains("stopped"));
            host.start_again();
            for (nic, socket) in [(&mut receiver.nic, sockets[1]), (&mut sender.nic, sockets[0])] {
                nic.connection.reopen(&host.path(socket)).unwrap();
                for queue in [&nic.pairs[0].rx, &nic.pairs[0].tx] {
                    nic.connection.start(queue, fastrand::u16(..) & 0x80ff).unwrap();
                }
            }
            sender.wait_until_taken();
            // No kill can touch this one, so it marks the end.
            sender.send_up_to(sender.next + 1);
            sender.wait_until_taken();
            let damage = receiver.collect_after_kill(sender.next);
            assert!(damage.repeated <= BATCH, "{ring:?}: {damage:?}");
            assert!(damage.lost == 0 || may_lose, "{ring:?}: {damage:?}");
            // A packed ring forgets the lengths of a torn batch.
            let is_packed = ring.contains(&VIRTIO_F_RING_PACKED);
            assert!(damage.empty_buffers == 0 || is_packed, "{ring:?}: {damage:?}");
        }
        assert!(!host.process.log().contains("stopped"));
    }
}

#[test]
fn a_successor_waits_for_a_tap_that_is_still_open() {
    let network = Network::enter();
    network.ip("tuntap add tap0 mode tap");
    let mut first = Host::start("--uplink tap=tap0");
    let second = std::thread::spawn(|| Host::start("--uplink tap=tap0"));
    std::thread::sleep(Duration::from_millis(500));
    assert!(!second.is_finished());
    first.process.terminate();
    assert_eq!(second.join().unwrap().device("tap0")["connected"], true);
}
