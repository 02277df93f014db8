//! Checksum and segmentation offloads between ports, and coalescing.

use crate::support::*;

const FLOWS: [Flow; 2] = [Flow { ipv6: false, port: 1 }, Flow { ipv6: true, port: 1 }];
const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;

fn partial(flow: Flow) -> Header {
    Header {
        flags: NEEDS_CHECKSUM,
        checksum_start: flow.transport_offset(),
        checksum_offset: 16,
        ..Header::default()
    }
}

fn large(flow: Flow) -> Header {
    let (gso_type, header_len) = (if flow.ipv6 { 4 } else { 1 }, flow.transport_offset() + 20);
    Header { gso_type, header_len, gso_size: Flow::SEGMENT_LEN as u16, ..partial(flow) }
}

fn link(options: &str, receiver_features: &[u32]) -> (Host, Nic, Nic) {
    let host = Host::start(&format!("--net socket=a.sock --net socket=b.sock{options}"));
    let (sender, receiver) =
        (Nic::connect(&host, "a.sock", OFFLOADS), Nic::connect(&host, "b.sock", receiver_features));
    (host, sender, receiver)
}

#[test]
fn offloads_pass_through_to_a_receiver_that_has_them() {
    let (_host, mut sender, mut receiver) = link("", OFFLOADS);
    for flow in FLOWS {
        for (header, frame) in
            [(large(flow), flow.partial_frame(0, 60)), (partial(flow), flow.partial_frame(60, 1))]
        {
            sender.send_all(header, &[&frame]);
            assert!(receiver.receive_with_header() == (header, frame));
        }
    }
}

#[test]
fn offloads_are_done_in_software_for_a_receiver_that_lacks_them() {
    let (_host, mut sender, mut receiver) = link("", PLAIN);
    for flow in FLOWS {
        sender.send_all(large(flow), &[flow.partial_frame(0, 60)]);
        sender.send_all(partial(flow), &[flow.partial_frame(60, 1)]);
        for segment in flow.segments(61) {
            assert_eq!(receiver.receive(), segment);
        }
    }
}

#[test]
fn a_burst_of_segments_arrives_as_one_frame() {
    let (host, mut sender, mut receiver) = link("", OFFLOADS);
    for flow in FLOWS {
        sender.send_all(Header::default(), &flow.segments(20));
        assert!(receiver.receive_with_header() == (large(flow), flow.partial_frame(0, 20)));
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
        Header { checksum_start: 0, checksum_offset: 6, ..partial(flow) },
        Header { checksum_offset: frame.len() as u16 - 35, ..partial(flow) },
        Header { gso_size: 0, ..large(flow) },
        Header { gso_size: 1, ..large(flow) },
        Header { gso_type: 3, ..large(flow) },
        Header { gso_type: 0x81, ..large(flow) },
    ];
    lies.into_iter().for_each(|header| sender.send_all(header, &[&frame]));
    host.wait_for_counter("a", "tx_dropped_malformed", 6);
    receiver.send_all(partial(flow), &[&frame]);
    host.wait_for_counter("b", "tx_dropped_malformed", 1);
    assert_eq!((sender.try_receive(), receiver.try_receive()), (None, None));
}
