//! Merging, as a guest sees it. The coalescer's own tests go through its rules one by one.

use std::io::{Read, Write};
use std::net::TcpStream;

use gangway_rig::{HOST_V4, HOST_V6, Network, random_bytes, serve_once};
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with, sockopt};
use virtio_bindings::virtio_net::VIRTIO_NET_F_GUEST_ECN;

use super::in_place::receive_segments;
use super::offloads::{FLOWS, link};
use crate::support::*;

#[test]
fn a_burst_of_segments_arrives_as_one_frame() {
    let (host, mut sender, mut receiver) = link("", OFFLOADS);
    for flow in FLOWS {
        sender.send_all(Header::default(), &flow.segments(20));
        assert!(receiver.receive_with_header() == (Header::large(flow), flow.partial_frame(0, 20)));
    }
    host.wait_for_counter("b", "merged_segments", 40);
    host.wait_for_counter("b", "merged_frames", 2);
}

#[test]
fn nothing_is_merged_when_it_is_off_or_the_guest_could_not_take_it() {
    for (options, features) in [(",coalesce=off", OFFLOADS), ("", PLAIN)] {
        let (_host, mut sender, mut receiver) = link(options, features);
        sender.send_all(Header::default(), &FLOWS[0].segments(20));
        for segment in FLOWS[0].segments(20) {
            assert_eq!(receiver.receive(), segment);
        }
    }
}

#[test]
fn neighbours_from_separate_batches_are_joined_and_leave_when_the_hold_is_over() {
    let (host, mut sender, mut receiver) = link(",coalesce-hold=1s", OFFLOADS);
    let flow = FLOWS[1];
    [2, 0, 3, 1].into_iter().for_each(|number| sender.send(&flow.frame(number, 1)));
    assert_idle(&host);
    assert!(receiver.receive_with_header() == (Header::large(flow), flow.partial_frame(0, 4)));
}

#[test]
fn a_lone_request_and_the_end_of_a_message_are_never_held_and_never_overtake() {
    let (_host, mut sender, mut receiver) = link(",coalesce-hold=1s", OFFLOADS);
    let flow = FLOWS[0];
    let request = flow.segment(0, 0..1000, |tcp| tcp.psh = true);
    sender.send(&request);
    assert_eq!(receiver.try_receive(), Some(request));

    sender.send_all(
        Header::default(),
        &[flow.frame(1, 1), flow.segment(2, 2000..3000, |tcp| tcp.psh = true)],
    );
    assert_eq!(receiver.try_receive().map(|frame| frame.len()), Some(2054));

    let fin = flow.segment(5, 5000..5000, |tcp| tcp.fin = true);
    sender.send_all(Header::default(), &[&flow.frame(3, 1), &flow.frame(4, 1), &fin]);
    assert_eq!(receiver.try_receive(), Some(flow.partial_frame(3, 2)));
    assert_eq!(receiver.try_receive(), Some(fin));
}

#[test]
fn ethernet_padding_is_not_merged_as_data() {
    let (_host, mut sender, mut receiver) = link("", OFFLOADS);
    for len in 1..=5 {
        let mut tiny = FLOWS[0].segment(1, 1000..1000 + len, |_| ());
        tiny.resize(60, 0xee);
        sender.send_all(Header::default(), &[FLOWS[0].frame(0, 1), tiny]);
        assert_eq!(
            receiver.receive_with_header().1[54..],
            FLOWS[0].segment(0, 0..1000 + len, |_| ())[54..]
        );
    }
}

#[test]
fn only_a_guest_that_knows_ecn_gets_cwr_on_a_merged_frame() {
    let segments = [FLOWS[0].segment(0, 0..1000, |tcp| tcp.cwr = true), FLOWS[0].frame(1, 1)];
    for (extra, gso_type) in [(&[VIRTIO_NET_F_GUEST_ECN][..], 0x81), (&[], 0)] {
        let (_host, mut sender, mut receiver) = link("", &[OFFLOADS, extra].concat());
        sender.send_all(Header::default(), &segments);
        assert_eq!(receiver.receive_with_header().0.gso_type, gso_type);
    }
}

#[test]
fn ten_thousand_flows_take_no_more_memory_than_the_bounds_allow() {
    let (host, mut sender, mut receiver) = link(",coalesce-hold=1s", OFFLOADS);
    let before = host.private_kib();
    for ports in (0..10_000).collect::<Vec<_>>().chunks(80) {
        let frames: Vec<_> =
            ports.iter().map(|&port| Flow { ipv6: false, port }.frame(0, 1)).collect();
        sender.send_all(Header::default(), &frames);
        receiver.discard();
    }
    gangway_rig::wait_until("all are delivered", || {
        receiver.discard();
        host.counter("b", "rx_frames") == 10_000
    });
    // The held segments, the backlog, and the tables of both.
    assert!(host.private_kib() <= before + 2560, "from {before} to {} KiB", host.private_kib());
}

/// What Linux sends in a bulk transfer over a wire, with the addresses of stations 1 and 2.
fn capture(host: std::net::IpAddr) -> Vec<Vec<u8>> {
    let network = Network::enter();
    network.ip("link set lo mtu 1500 gso_max_segs 1 up");
    network.configure("lo");
    let tap =
        socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::NONBLOCK, Some(eth::ALL))
            .unwrap();
    sockopt::set_socket_recv_buffer_size_force(&tap, 64 << 20).unwrap();
    let (address, server) = serve_once(host, |mut stream| {
        (1..40).for_each(|number| {
            stream.write_all(&random_bytes(number, 1777 * number as usize)).unwrap()
        });
    });
    TcpStream::connect(address).unwrap().read_to_end(&mut Vec::new()).unwrap();
    server.join().unwrap();

    let (mut bytes, transport) = ([0; 2048], if host.is_ipv6() { 54 } else { 34 });
    let frames = std::iter::from_fn(|| {
        let len = rustix::io::read(&tap, &mut bytes).ok()?;
        let mut frame = [&mac(2), &mac(1), &bytes[12..len]].concat();
        // The loopback device leaves this undone.
        gangway_packet::checksum::finish_checksum(&mut frame, transport, 16);
        Some(frame)
    });
    let from_server =
        |frame: &Vec<u8>| frame[usize::from(transport)..][..2] == address.port().to_be_bytes();
    let mut frames: Vec<_> = frames.filter(from_server).collect();
    // Each frame shows once on its way out, and once on its way in.
    let mut seen = std::collections::HashSet::new();
    frames.retain(|frame| seen.insert(frame.clone()));
    frames
}

#[test]
fn a_capture_of_linux_comes_back_when_the_merged_frames_are_cut() {
    for address in [HOST_V4, HOST_V6] {
        let (mut captured, (host, mut sender, mut receiver)) =
            (capture(address), link("", OFFLOADS));
        let mut pieces = Vec::new();
        for batch in captured.chunks(50) {
            sender.send_all(Header::default(), batch);
            pieces.extend(receive_segments(&mut receiver, batch.len()));
        }
        assert!(host.counter("b", "merged_segments") > captured.len() as u64 / 2);
        // Linux may itself have sent some out of order, from two CPUs.
        captured.sort();
        pieces.sort();
        assert!(pieces == captured);
    }
}
