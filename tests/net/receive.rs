//! How frames meet a guest's receive buffers and queues.

use std::collections::HashMap;

use virtio_bindings::virtio_net::{VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};

use crate::support::*;

/// A sender, and a receiver that has posted no buffers.
fn link(features: &[u32], pairs: usize) -> (Host, Nic, Nic) {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let (sender, receiver) = (
        Nic::connect(&host, "a.sock", PLAIN),
        Nic::without_buffers(&host, "b.sock", features, pairs),
    );
    (host, sender, receiver)
}

/// Sends from station 2 to station 1 twice. By then the pair's poller has seen its earlier kicks.
pub fn assert_heard(pair: &mut Pair, listener: &mut Pair) {
    for sent in [60, 61].map(|len| frame(2, 1, len)) {
        pair.send(&sent);
        assert_eq!(listener.receive(), sent);
    }
}

#[test]
fn every_length_crosses_the_edges_of_mergeable_buffers() {
    let (_host, mut sender, mut receiver) = link(PLAIN, 1);
    receiver.post(250, 300);
    for len in (14..1300).chain([9000, 65535, 65549]) {
        let sent = frame(1, 2, len);
        sender.send(&sent);
        assert!(receiver.receive() == sent, "{len} bytes");
    }
}

#[test]
fn a_large_frame_waits_while_buffers_come_one_at_a_time() {
    let (_host, mut sender, mut receiver) = link(PLAIN, 1);
    let frames = [frame(1, 2, 65535), frame(1, 2, 60)];
    sender.send_all(Header::default(), &frames);
    for _ in 0..33 {
        assert_eq!(receiver.try_receive(), None);
        // Long enough for the poller to fall asleep.
        std::thread::sleep(std::time::Duration::from_millis(2));
        receiver.post(1, 2048);
    }
    assert!([receiver.receive(), receiver.receive()] == frames);
}

#[test]
fn a_frame_that_can_never_fit_is_dropped_and_blocks_nothing() {
    for (features, buffer_len) in [(&[][..], 1526), (PLAIN, 16)] {
        let (host, mut sender, mut receiver) = link(features, 1);
        receiver.post(256, buffer_len);
        let fitting = frame(1, 2, 1514);
        sender.send_all(Header::default(), &[&frame(1, 2, 9000), &fitting]);
        assert_eq!(receiver.receive(), fitting);
        host.wait_for_counter("b", "rx_dropped_unfit", 1);
    }
}

#[test]
fn a_stalled_receiver_holds_up_nobody_and_gets_the_oldest_frames_in_order() {
    let (host, mut sender, mut receiver) = link(PLAIN, 1);
    let frames: Vec<_> = (0..1500).map(|_| frame(1, 2, 100)).collect();
    frames.chunks(50).for_each(|batch| sender.send_all(Header::default(), batch));
    host.wait_for_counter("b", "rx_dropped_full", 1500 - 1024);
    receiver.post(8, 2048);
    for sent in &frames[..1024] {
        assert_eq!(receiver.receive(), *sent);
    }
    host.wait_for_counter("b", "rx_frames", 1024);
}

/// Such a run takes the express path, and single frames do not.
#[test]
fn a_run_of_frames_reaches_the_same_queues_in_the_same_form_as_single_ones() {
    for features in [OFFLOADS, PLAIN] {
        let host = Host::start("--net socket=a.sock --net socket=b.sock,mac=02:00:00:00:00:02");
        let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
        let mut receiver =
            Nic::without_buffers(&host, "b.sock", &[features, &[VIRTIO_NET_F_MQ]].concat(), 3);
        for pair in &mut receiver.pairs {
            pair.post(256, 1024);
            assert_heard(pair, &mut sender);
        }
        for (ipv6, is_partial) in [(false, false), (false, true), (true, false), (true, true)] {
            let flows = (0..60).map(|port| Flow { ipv6, port });
            let request = |flow: Flow| {
                let frame = flow.segment(0, 0..20 * usize::from(flow.port), |tcp| tcp.psh = true);
                if is_partial { flow.with_partial_checksum(frame) } else { frame }
            };
            let frames: Vec<_> = flows.map(request).collect();
            let header = if is_partial {
                Header::partial(Flow { ipv6, port: 0 })
            } else {
                Header::default()
            };
            let [in_a_run, singly] = [frames.len(), 1].map(|batch| {
                frames.chunks(batch).for_each(|batch| sender.send_all(header, batch));
                let take = |pair: &mut Pair| {
                    std::iter::from_fn(|| pair.try_receive_with_header()).collect()
                };
                receiver.pairs.iter_mut().map(take).collect::<Vec<Vec<_>>>()
            });
            assert_eq!(singly.iter().map(Vec::len).sum::<usize>(), frames.len());
            assert!(in_a_run == singly && singly.iter().all(|queue| !queue.is_empty()));
        }
    }
}

#[test]
fn flows_spread_over_the_queues_that_have_buffers_and_each_keeps_its_order() {
    let (_host, mut sender, mut receiver) = link(&[VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MQ], 4);
    for pair in [0, 2, 3] {
        receiver.pairs[pair].post(256, 2048);
        assert_heard(&mut receiver.pairs[pair], &mut sender);
    }
    let flows = || (0..60).map(|port| Flow { ipv6: port % 2 == 0, port });
    for number in 0..3 {
        sender.send_all(
            Header::default(),
            &flows().map(|flow| flow.frame(number, 1)).collect::<Vec<_>>(),
        );
    }

    let mut places = HashMap::new();
    for (queue, pair) in receiver.pairs.iter_mut().enumerate() {
        let frames: Vec<_> = std::iter::from_fn(|| pair.try_receive()).collect();
        assert_eq!(frames.is_empty(), queue == 1);
        places.extend(
            frames.into_iter().enumerate().map(|(position, frame)| (frame, (queue, position))),
        );
    }
    for flow in flows() {
        let places: Vec<_> = flow.segments(3).iter().map(|segment| places[segment]).collect();
        assert!(places.is_sorted() && places[0].0 == places[2].0, "{places:?}");
    }
}
