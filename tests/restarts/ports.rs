//! Ports carry on from what their rings show, whatever base the VMM sends.

use gangway_rig::{Network, PATIENCE};
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};

use super::for_a_random_while;
use crate::support::*;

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
        let [mut sender, mut receiver] =
            sockets.map(|socket| Nic::connect(&host, socket, &[PLAIN, ring].concat()));
        // Each takes two buffers on both sides.
        let flood = <[_; 2]>::from(sender.stage(&frame(1, 2, 3000)).split_at(100));
        for _ in 0..125 {
            let mut lent = 0;
            for_a_random_while(|| {
                lent -= std::iter::from_fn(|| sender.tx.ring.pop().unwrap()).count();
                while sender.tx.ring.add(&flood, &[]).is_ok() {
                    lent += 1;
                }
                sender.tx.notify().unwrap();
                receiver.discard();
            });
            host.process.kill();
            host.start_again();
            for (nic, socket) in [(&mut receiver, sockets[1]), (&mut sender, sockets[0])] {
                nic.connection.reopen(&host.path(socket)).unwrap();
                for queue in [&nic.pairs[0].rx, &nic.pairs[0].tx] {
                    nic.connection.start(queue, fastrand::u16(..) & 0x80ff).unwrap();
                }
            }
            (0..lent).for_each(|_| assert!(sender.tx.wait(PATIENCE).unwrap().is_some()));
            // The first frame of a torn batch comes as empty buffers, which only `discard` takes.
            receiver.discard();
            let last = frame(1, 2, 100);
            sender.send(&last);
            while receiver.receive() != last {}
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
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(!second.is_finished());
    first.process.terminate();
    assert_eq!(second.join().unwrap().device("tap0")["connected"], true);
}
