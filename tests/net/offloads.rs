//! Checksum and segmentation offloads between ports.

use vhost::VhostBackend;
use vhost::vhost_user::Frontend;
use virtio_bindings::virtio_net::*;

use crate::support::*;

pub const FLOWS: [Flow; 2] = [Flow { ipv6: false, port: 1 }, Flow { ipv6: true, port: 1 }];
const DATA_VALID: u8 = 2;
const USO: [u32; 3] = [VIRTIO_NET_F_HOST_USO, VIRTIO_NET_F_GUEST_USO4, VIRTIO_NET_F_GUEST_USO6];

pub fn link(options: &str, receiver_features: &[u32]) -> (Host, Nic, Nic) {
    let host = Host::start(&format!("--net socket=a.sock --net socket=b.sock{options}"));
    let (sender, receiver) =
        (Nic::connect(&host, "a.sock", OFFLOADS), Nic::connect(&host, "b.sock", receiver_features));
    (host, sender, receiver)
}

#[test]
fn offloads_pass_through_to_a_receiver_that_has_them() {
    let (_host, mut sender, mut receiver) = link("", OFFLOADS);
    for flow in FLOWS {
        for (header, frame) in [
            (Header::large(flow), flow.partial_frame(0, 60)),
            (Header::partial(flow), flow.partial_frame(60, 1)),
        ] {
            sender.send_all(header, &[&frame]);
            assert!(receiver.receive_with_header() == (header, frame));
        }
    }
}

#[test]
fn offloads_are_done_in_software_for_a_receiver_that_lacks_them() {
    let (_host, mut sender, mut receiver) = link("", PLAIN);
    for flow in FLOWS {
        sender.send_all(Header::large(flow), &[flow.partial_frame(0, 60)]);
        sender.send_all(Header::partial(flow), &[flow.partial_frame(60, 1)]);
        for segment in flow.segments(61) {
            assert_eq!(receiver.receive(), segment);
        }
    }
}

#[test]
fn a_guest_cannot_vouch_for_a_bad_checksum() {
    let (_host, mut sender, mut receiver) = link("", OFFLOADS);
    let mut segments = FLOWS[0].segments(3);
    segments[1][500] ^= 1;
    sender.send_all(Header { flags: DATA_VALID, ..Header::default() }, &segments);
    for segment in segments {
        assert_eq!(receiver.receive(), segment);
    }
}

#[test]
fn a_header_that_lies_or_was_not_negotiated_costs_only_its_frame() {
    let (host, mut sender, mut receiver) = link("", PLAIN);
    let (flow, frame) = (FLOWS[0], FLOWS[0].partial_frame(0, 10));
    let lies = [
        Header { checksum_start: 0, checksum_offset: 6, ..Header::partial(flow) },
        Header { checksum_offset: frame.len() as u16 - 35, ..Header::partial(flow) },
        Header { gso_size: 0, ..Header::large(flow) },
        Header { gso_size: 1, ..Header::large(flow) },
        Header { gso_type: 3, ..Header::large(flow) },
        Header { gso_type: 5, ..Header::large(flow) },
        Header { gso_type: 0x81, ..Header::large(flow) },
    ];
    lies.into_iter().for_each(|header| sender.send_all(header, &[&frame]));
    host.wait_for_counter("a", "tx_dropped_malformed", 7);
    receiver.send_all(Header::partial(flow), &[&frame]);
    host.wait_for_counter("b", "tx_dropped_malformed", 1);
    assert_eq!((sender.try_receive(), receiver.try_receive()), (None, None));
}

#[test]
fn an_offload_cannot_rewrite_a_tag_or_the_type_behind_it() {
    let (host, mut sender, mut receiver) = link("", PLAIN);
    let mut sent = frame(1, 2, 100);
    let mut refused = 0;
    for tags in 1..=3 {
        sent = tagged(5, &sent);
        for checksum_start in 14..=14 + 4 * tags {
            let header = Header { checksum_start, checksum_offset: 0, ..Header::partial(FLOWS[0]) };
            sender.send_all(header, &[&sent]);
            let is_behind_header = checksum_start == 14 + 4 * tags;
            assert_eq!(receiver.try_receive().is_some(), is_behind_header, "{checksum_start}");
            refused += u64::from(!is_behind_header);
        }
    }
    host.wait_for_counter("a", "tx_dropped_malformed", refused);
}

#[test]
fn a_port_without_guest_offloads_offers_none_for_receiving_and_all_for_sending() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock,guest-offloads=off");
    let [with, without] = ["a.sock", "b.sock"]
        .map(|socket| Frontend::connect(host.path(socket), 2).unwrap().get_features().unwrap());
    let receive_offloads = [
        VIRTIO_NET_F_GUEST_CSUM,
        VIRTIO_NET_F_GUEST_TSO4,
        VIRTIO_NET_F_GUEST_TSO6,
        VIRTIO_NET_F_GUEST_ECN,
        VIRTIO_NET_F_GUEST_USO4,
        VIRTIO_NET_F_GUEST_USO6,
    ];
    assert_eq!(with - without, receive_offloads.iter().map(|bit| 1 << bit).sum::<u64>());
}

pub fn with_uso() -> Vec<u32> {
    [OFFLOADS, &USO].concat()
}

/// A frame that stands for datagrams of 1,000 bytes to a port of station 1.
pub fn large_datagram(port: u16, payload: &[u8]) -> (Header, Vec<u8>) {
    let mut frame = datagram(1, port, payload);
    // 192.0.2.1, 192.0.2.2 and protocol 17, and then the length.
    frame[40..42].copy_from_slice(&(0x8415 + 8 + payload.len() as u16).to_be_bytes());
    (Header { gso_type: 5, header_len: 42, checksum_offset: 6, ..Header::large(FLOWS[0]) }, frame)
}

#[test]
fn a_large_udp_frame_stays_whole_only_for_a_receiver_that_takes_it() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock --net socket=c.sock");
    let [mut sender, mut able] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, &with_uso()));
    let mut unable = Nic::connect(&host, "c.sock", OFFLOADS);
    let payload = gangway_rig::random_bytes(1, 4500);
    let (header, frame) = large_datagram(9, &payload);
    sender.send_all(header, &[&frame]);
    assert!(able.receive_with_header() == (header, frame));
    for part in payload.chunks(1000) {
        // Past the IPv4 header, whose ID counts up.
        assert_eq!(unable.receive()[34..], datagram(1, 9, part)[34..]);
    }
}

#[test]
fn jumbo_frames_cross_whole_and_are_merged() {
    let (_host, mut sender, mut receiver) = link("", OFFLOADS);
    let flow = FLOWS[0];
    let segments: Vec<_> =
        (0..7).map(|at| flow.segment(at, 9000 * at..9000 * (at + 1), |_| ())).collect();
    sender.send_all(Header::default(), &segments);
    let merged = (Header { gso_size: 9000, ..Header::large(flow) }, flow.partial_frame(0, 63));
    assert!(receiver.receive_with_header() == merged);
}
