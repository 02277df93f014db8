//! Frames that are merged in a guest's own buffers.

use std::num::NonZeroU16;

use gangway_packet::{Checksum, Gso, GsoKind, IpVersion};
use gangway_pmd::raw::Buffer;
use gangway_reassembly::segment;
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::offloads::FLOWS;
use crate::support::*;

/// Frames end only when they are full, pushed or cut short.
const PORTS: &str = "--net socket=a.sock --net socket=b.sock,coalesce-hold=1s";

/// A receiver whose ring is full of buffers of one length, which lie in the returned range.
pub fn receiver(host: &Host, socket: &str, features: &[u32], buffer_len: u32) -> (Nic, Buffer) {
    let mut nic = Nic::with_rings(host, socket, features, 1, 1024);
    let start = nic.memory.allocate(1).unwrap().address;
    nic.post(1024, buffer_len);
    let end = nic.memory.allocate(1).unwrap().address;
    (nic, Buffer { address: start, len: (end - start) as u32 })
}

/// A whole frame in order, after which the next ones are merged in place.
pub fn prelude() -> Vec<Vec<u8>> {
    Flow { ipv6: false, port: 999 }.segments(64)
}

fn calm(sender: &mut Nic, receiver: &mut Nic) {
    sender.send_all(Header::default(), &prelude());
    assert_eq!(receive_segments(receiver, 64), prelude());
}

pub fn pushed(flow: Flow, number: usize) -> Vec<u8> {
    let start = number * Flow::SEGMENT_LEN;
    flow.segment(number, start..start + Flow::SEGMENT_LEN, |tcp| tcp.psh = true)
}

/// The segments that the next frames stand for.
pub fn receive_segments(receiver: &mut Pair, count: usize) -> Vec<Vec<u8>> {
    let mut segments = Vec::new();
    while segments.len() < count {
        let (header, mut frame) = receiver.receive_with_header();
        let Some(size) = NonZeroU16::new(header.gso_size) else {
            assert_eq!(header, Header::default());
            segments.push(frame);
            continue;
        };
        let gso = Gso { kind: GsoKind::Tcp(IpVersion::V4), size, header_len: 0, ecn: false };
        let checksum =
            Checksum::Partial { start: header.checksum_start, offset: header.checksum_offset };
        segment(&mut frame, checksum, gso, |piece| segments.push(piece.to_vec())).unwrap();
    }
    segments
}

/// Runs of segments of one odd or even length, with pushes, bad checksums and other frames among
/// them. The last is pushed.
pub fn traffic(random: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let (flow, len) = (FLOWS[random.usize(..2)], random.usize(7..1449));
    let mut frames = Vec::new();
    for number in 0..random.usize(1..70) {
        let bytes = number * len..(number + 1) * len;
        let mut segment = flow.segment(number, bytes.clone(), |_| ());
        match random.u8(..60) {
            0 => segment = flow.segment(number, bytes, |tcp| tcp.psh = true),
            1 => *segment.last_mut().unwrap() ^= 1,
            2 => frames.push(flow.segment(number, bytes.start..bytes.start, |_| ())),
            _ => {}
        }
        frames.push(segment);
    }
    frames.push(flow.segment(0, 1 << 20..(1 << 20) + 9, |tcp| tcp.psh = true));
    frames
}

#[test]
fn random_traffic_comes_out_as_it_went_in_whatever_the_buffers_are() {
    let packed = [OFFLOADS, &[VIRTIO_F_RING_PACKED]].concat();
    let unmergeable: Vec<_> =
        OFFLOADS.iter().copied().filter(|&bit| bit != VIRTIO_NET_F_MRG_RXBUF).collect();
    for (features, buffer_len) in
        [(OFFLOADS, 333), (OFFLOADS, 4096), (&packed, 1536), (&unmergeable, 65562)]
    {
        let host = Host::start(PORTS);
        let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
        let (mut receiver, _) = receiver(&host, "b.sock", features, buffer_len);
        let mut random = fastrand::Rng::with_seed(buffer_len.into());
        for round in 0..150 {
            let frames = traffic(&mut random);
            sender.send_all(Header::default(), &frames);
            let received = receive_segments(&mut receiver, frames.len());
            assert!(received == frames, "{buffer_len} bytes a buffer, round {round}");
        }
        assert!(host.counter("b", "merged_in_place") > host.counter("b", "merged_segments") / 2);
        assert_eq!(host.drops("b"), 0);
    }
}

#[test]
fn a_guest_that_rewrites_its_buffers_in_the_middle_spoils_only_the_payload_that_was_there() {
    let host = Host::start(PORTS);
    let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
    let (mut receiver, buffers) = receiver(&host, "b.sock", OFFLOADS, 1536);
    calm(&mut sender, &mut receiver);
    for flow in FLOWS {
        sender.send_all(Header::default(), &flow.segments(10));
        receiver.memory.write(buffers.address, &vec![0xfe; buffers.len as usize]).unwrap();
        sender.send_all(Header::default(), &[flow.frame(10, 1), pushed(flow, 11)]);

        let mut expected =
            flow.with_partial_checksum(flow.segment(0, 0..12_000, |tcp| tcp.psh = true));
        expected[usize::from(flow.transport_offset()) + 20..][..10_000].fill(0xfe);
        assert!(receiver.receive_with_header() == (Header::large(flow), expected));
    }
}

#[test]
fn a_ring_that_runs_out_ends_the_frame_and_loses_nothing() {
    let host = Host::start(PORTS);
    let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
    let mut receiver = Nic::without_buffers(&host, "b.sock", OFFLOADS, 1);
    receiver.post(40, 2048);
    calm(&mut sender, &mut receiver);
    let frames = [FLOWS[0].segments(199), vec![pushed(FLOWS[0], 199)]].concat();
    frames.chunks(50).for_each(|batch| sender.send_all(Header::default(), batch));
    assert!(receive_segments(&mut receiver, 200) == frames);
    // 64 segments fill 32 buffers, and the other 8 take 16 more.
    host.wait_for_counter("b", "merged_in_place", 80);
}

#[test]
fn a_kill_in_the_middle_of_a_merge_shows_the_guest_nothing_and_costs_it_no_buffer() {
    for ring in [&[][..], &[VIRTIO_F_RING_PACKED]] {
        let (mut host, features) = (Host::start(PORTS), [OFFLOADS, ring].concat());
        let mut sender = Nic::connect(&host, "a.sock", &features);
        let mut receiver = Nic::without_buffers(&host, "b.sock", &features, 1);
        // Just enough for a whole frame.
        receiver.post(32, 2048);
        for held in [1, 2, 17, 63] {
            calm(&mut sender, &mut receiver);
            sender.send_all(Header::default(), &FLOWS[0].segments(held));
            host.process.kill();
            host.start_again();
            for (nic, socket) in [(&mut receiver, "b.sock"), (&mut sender, "a.sock")] {
                nic.connection.reopen(&host.path(socket)).unwrap();
                for queue in [&nic.pairs[0].rx, &nic.pairs[0].tx] {
                    nic.connection.start(queue, 0).unwrap();
                }
            }
            assert_eq!(receiver.try_receive(), None);
        }
        calm(&mut sender, &mut receiver);
    }
}

#[test]
fn a_stop_or_a_change_of_memory_closes_the_open_frame_first() {
    let mut host = Host::start(PORTS);
    let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
    let (mut receiver, _) = receiver(&host, "b.sock", OFFLOADS, 1536);
    calm(&mut sender, &mut receiver);
    let whole = Some(FLOWS[0].partial_frame(0, 5));

    sender.send_all(Header::default(), &FLOWS[0].segments(5));
    vhost::VhostBackend::set_mem_table(
        &receiver.connection.frontend,
        &[receiver.memory.describe()],
    )
    .unwrap();
    assert!(receiver.try_receive() == whole);
    host.wait_for_counter("b", "merged_in_place", 5);

    sender.send_all(Header::default(), &FLOWS[0].segments(5));
    host.process.terminate();
    assert!(receiver.try_receive() == whole);
}
