//! Large frames with unusual headers, for a receiver that takes only whole segments.

use etherparse::checksum::Sum16BitWords;

use super::offloads::{FLOWS, link};
use crate::support::*;

/// The first hop of a source route, which is not in the transport's checksum.
const HOP_V4: [u8; 4] = [192, 0, 2, 77];
const HOP_V6: [u8; 16] = [7; 16];

/// Rewrites the headers of a plain frame.
type Disguise = fn(&[u8]) -> Vec<u8>;

fn insert(frame: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    [&frame[..at], bytes, &frame[at..]].concat()
}

fn grow_length(frame: &mut [u8], at: usize, by: usize) {
    let len = u16::from_be_bytes([frame[at], frame[at + 1]]) + by as u16;
    frame[at..at + 2].copy_from_slice(&len.to_be_bytes());
}

fn three_tags(frame: &[u8]) -> Vec<u8> {
    tagged(1, &tagged(2, &tagged(3, frame)))
}

fn two_labels(frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &[0x88, 0x47, 0, 1, 0, 64, 0, 2, 1, 64], &frame[14..]].concat()
}

/// The packet's destination moves into an option, and a first hop takes its place.
fn source_route(frame: &[u8]) -> Vec<u8> {
    let mut frame = insert(frame, 34, &[&[1, 131, 7, 4], &frame[30..34]].concat());
    frame[14] += 2;
    grow_length(&mut frame, 16, 8);
    frame[30..34].copy_from_slice(&HOP_V4);
    frame[24..26].fill(0);
    let checksum = Sum16BitWords::new().add_slice(&frame[14..42]).ones_complement();
    frame[24..26].copy_from_slice(&checksum.to_ne_bytes());
    frame
}

/// Likewise, with a list of `HOPS` segments.
fn routing_header<const HOPS: u8>(frame: &[u8]) -> Vec<u8> {
    let start = [6, 2 * HOPS, 4, HOPS - 1, HOPS - 1, 0, 0, 0];
    let header = [&start, &frame[38..54], &HOP_V6.repeat(usize::from(HOPS) - 1)].concat();
    let mut frame = insert(frame, 54, &header);
    frame[20] = 43;
    grow_length(&mut frame, 18, header.len());
    frame[38..54].copy_from_slice(&HOP_V6);
    frame
}

#[test]
fn a_large_frame_is_cut_behind_tags_labels_and_source_routes() {
    let (host, mut sender, mut receiver) = link("", PLAIN);
    let [v4, v6] = FLOWS;
    let cases: [(&str, Flow, Disguise); 7] = [
        ("three tags", v4, three_tags),
        ("three tags", v6, three_tags),
        ("labels", v4, two_labels),
        ("labels", v6, two_labels),
        ("source route", v4, source_route),
        ("routing header", v6, routing_header::<2>),
        ("long routing header", v6, routing_header::<30>),
    ];
    for (name, flow, disguise) in cases {
        let plain = flow.partial_frame(0, 5);
        let large = disguise(&plain);
        let checksum_start = flow.transport_offset() + (large.len() - plain.len()) as u16;
        sender.send_all(Header { checksum_start, ..Header::large(flow) }, &[large]);
        for segment in flow.segments(5) {
            assert!(receiver.try_receive() == Some(disguise(&segment)), "{name}");
        }
    }
    assert_eq!(host.drops("b"), 0);
}

#[test]
fn a_large_frame_whose_checksum_starts_elsewhere_is_dropped_and_not_cut_wrongly() {
    let (host, mut sender, mut receiver) = link("", PLAIN);
    let header = Header { checksum_start: 104, ..Header::large(FLOWS[0]) };
    sender.send_all(header, &[FLOWS[0].partial_frame(0, 5)]);
    assert_eq!(receiver.try_receive(), None);
    host.wait_for_counter("b", "rx_dropped_unfit", 1);
}
