//! Queues that the VMM has disabled: for good, or for a pause.

use gangway_rig::PATIENCE;
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};

use crate::support::*;

/// A guest with two queue pairs, and one that listens.
fn link() -> (Host, Nic, Nic) {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let features = [VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MQ];
    let sender = Nic::without_buffers(&host, "a.sock", &features, 2);
    let receiver = Nic::connect(&host, "b.sock", PLAIN);
    (host, sender, receiver)
}

fn enable(nic: &mut Nic, queues: std::ops::Range<usize>, is_enabled: bool) {
    queues.for_each(|queue| nic.connection.frontend.set_vring_enable(queue, is_enabled).unwrap());
}

#[test]
fn a_pair_that_the_guest_gives_up_returns_its_frames_unsent() {
    let (host, mut sender, mut receiver) = link();
    enable(&mut sender, 2..4, false);
    sender.pairs[1].send_all(Header::default(), &[frame(1, 2, 60), frame(1, 2, 60)]);
    assert_eq!(receiver.try_receive(), None);
    host.wait_for_counter("a", "tx_dropped_disabled", 2);

    enable(&mut sender, 2..4, true);
    let sent = frame(1, 2, 60);
    sender.pairs[1].send(&sent);
    assert_eq!(receiver.receive(), sent);
}

#[test]
fn a_pause_of_all_pairs_touches_no_ring_and_loses_no_frame() {
    let (host, mut sender, mut receiver) = link();
    enable(&mut sender, 0..4, false);
    let mut frames = [frame(1, 2, 60), frame(1, 2, 60)];
    for (pair, frame) in sender.pairs.iter_mut().zip(&frames) {
        let buffer = pair.stage(frame);
        pair.offer([buffer]);
    }
    // The poller has had many rounds by the end of this.
    (0..100).for_each(|_| receiver.send(&frame(2, 1, 60)));
    assert!(sender.pairs.iter_mut().all(|pair| pair.tx.ring.pop().unwrap().is_none()));

    // A slow VMM: the later queues are still disabled when the first runs again.
    enable(&mut sender, 0..1, true);
    for pair in &mut sender.pairs {
        pair.tx.wait(PATIENCE).unwrap().expect("the frame was not taken");
    }
    enable(&mut sender, 1..4, true);
    let mut received = [receiver.receive(), receiver.receive()];
    frames.sort();
    received.sort();
    assert_eq!(received, frames);
    assert_eq!(host.counter("a", "tx_dropped_disabled"), 0);
}
