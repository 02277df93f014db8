//! What is merged, and into what.

use gangway_packet::checksum::finish_checksum;
use gangway_packet::{Capabilities, Checksum, Offload, flow_hash};
use gangway_reassembly::Rules;

use crate::frames::*;
use crate::queue::*;

#[test]
fn a_merged_frame_is_the_large_segment_that_the_sender_could_have_sent() {
    for first in every_layout() {
        let [(offload, mut merged)] = coalesce(&stream(first, 5)).try_into().unwrap();
        let (gso, Checksum::Partial { start, offset }) = (offload.gso.unwrap(), offload.checksum)
        else {
            panic!("{offload:?}")
        };
        assert_eq!((gso.size.get(), usize::from(gso.header_len)), (1001, merged.len() - 5005));
        finish_checksum(&mut merged, start, offset);
        assert_eq!(merged, Segment { len: 5005, ..first }.frame());
    }
}

#[test]
fn a_segment_that_differs_in_any_field_is_not_merged() {
    for (first, oddity) in
        every_layout().flat_map(|first| ODDITIES.map(|oddity| (first, Some(oddity))))
    {
        for pair in [
            [first, Segment { oddity, ..first.next() }],
            [Segment { oddity, ..first }, first.next()],
        ] {
            let frames = pair.map(Segment::frame);
            let mut queue =
                Queue::with(Capabilities { ecn: false, ..Capabilities::ALL }, Rules::default());
            frames.iter().for_each(|frame| queue.push(frame));
            assert_eq!(queue.finish(), unchanged(&frames), "{pair:?}");
        }
    }
}

#[test]
fn ipv4_ids_must_count_up_or_stay_fixed_under_df() {
    let merged = |ids: [u16; 3], oddity| {
        let first = Segment { oddity, ..Segment::first(false, 0, 100) };
        let segments = [first, first.next(), first.next().next()];
        coalesce(&[0, 1, 2].map(|at| Segment { id: ids[at], ..segments[at] }.frame())).len()
    };
    assert_eq!(
        [[7, 8, 9], [7, 7, 7], [7, 7, 9], [7, 8, 8], [7, 9, 11]].map(|ids| merged(ids, None)),
        [1, 1, 2, 2, 3]
    );
    assert_eq!(merged([7, 7, 7], Some(Oddity::IpFlag)), 3);
}

#[test]
fn ethernet_padding_is_never_taken_for_data() {
    for len in 1..=5 {
        let padded = |segment: Segment| [segment.frame(), vec![0xee; 6 - len]].concat();
        let tiny = Segment::first(false, 0, len);
        let frames = [padded(tiny), padded(tiny.next())];
        assert_eq!(coalesce(&frames), unchanged(&frames));

        let full = Segment::first(false, 0, 500);
        let last = Segment { len, ..full.next() };
        let delivered = coalesce(&[full.frame(), padded(last)]);
        assert_eq!(delivered.len(), 1);
        assert_eq!(cut_up(delivered), [full.frame(), last.frame()]);
    }
}

#[test]
fn a_fragment_does_not_overtake_held_data() {
    let first = Segment::first(false, 0, 100);
    let mut fragment = first.next().frame();
    fragment[20] = 0x20;
    let frames = [first.frame(), fragment];
    assert_eq!(coalesce(&frames), unchanged(&frames));
}

#[test]
fn partial_checksums_merge_only_with_the_right_pseudo_header() {
    let partial = Offload { checksum: Checksum::Partial { start: 34, offset: 16 }, gso: None };
    let whole = stream(Segment::first(false, 0, 100), 2);
    assert_eq!(coalesce_as(partial, &whole).len(), 2);

    // 192.0.2.1, 192.0.2.2, protocol 6 and 120 bytes, summed by hand.
    let seeded: Vec<_> =
        whole.iter().map(|frame| [&frame[..50], &[0x84, 0x82], &frame[52..]].concat()).collect();
    let delivered = coalesce_as(partial, &seeded);
    assert_eq!(delivered.len(), 1);
    assert_eq!(cut_up(delivered), whole);
}

#[test]
fn a_long_stream_is_merged_into_frames_of_at_most_64_kib() {
    let frames = stream(Segment::first(true, 2, 1400), 100);
    let delivered = coalesce(&frames);
    assert_eq!(
        delivered.iter().map(|(_, frame)| frame.len() / 1400).collect::<Vec<_>>(),
        [46, 46, 8]
    );
    assert_eq!(cut_up(delivered), frames);
}

#[test]
fn flows_spread_evenly_and_each_keeps_its_hash() {
    for first in every_layout() {
        let mut buckets = [0; 4];
        for port in 0..1000 {
            let hash = flow_hash(&Segment { port, ..first }.frame());
            assert_eq!(hash, flow_hash(&Segment { port, len: 3, ..first.next() }.frame()));
            buckets[hash as usize % 4] += 1;
        }
        assert!(buckets.iter().all(|count| (200..300).contains(count)), "{buckets:?}");
    }
}

#[test]
fn nothing_is_merged_for_a_version_that_the_receiver_cannot_take() {
    for ipv6 in [false, true] {
        let frames = stream(Segment::first(ipv6, 0, 100), 2);
        let takes = Capabilities { tso4: ipv6, tso6: !ipv6, ..Capabilities::ALL };
        let mut queue = Queue::with(takes, Rules::default());
        frames.iter().for_each(|frame| queue.push(frame));
        assert_eq!(queue.delivered, unchanged(&frames));
    }
}

#[test]
fn cwr_may_lead_a_frame_and_a_run_of_congestion_marks_is_merged() {
    for first in every_layout() {
        let mut sent = segments(first, 7);
        sent[2].oddity = Some(Oddity::Cwr);
        sent[5..].iter_mut().for_each(|segment| segment.oddity = Some(Oddity::Ecn));
        let frames: Vec<_> = sent.into_iter().map(Segment::frame).collect();
        let delivered = coalesce(&frames);
        let shapes =
            delivered.iter().map(|(offload, frame)| (frame.len() / 1001, offload.gso.unwrap().ecn));
        assert_eq!(shapes.collect::<Vec<_>>(), [(2, false), (3, true), (2, false)]);
        assert_eq!(cut_up(delivered), frames);
    }
}

#[test]
fn neighbours_are_joined_in_whatever_order_they_come() {
    for first in every_layout() {
        let frames = stream(first, 4);
        let orders = (0..256).map(|code| [0, 2, 4, 6].map(|shift| code >> shift & 3));
        for order in orders.filter(|order| (0..4).all(|place| order.contains(&place))) {
            assert!(
                coalesce(&order.map(|at| frames[at].clone())) == coalesce(&frames),
                "{order:?}"
            );
        }
    }
}

#[test]
fn a_push_behind_a_gap_leaves_as_soon_as_the_gap_is_filled() {
    let mut sent = segments(Segment::first(false, 1, 100), 3);
    sent[2].psh = true;
    let mut queue = Queue::new();
    for (at, delivered) in [(0, 0), (2, 0), (1, 1)] {
        queue.push(&sent[at].frame());
        assert_eq!(queue.delivered.len(), delivered);
    }
    assert_eq!(cut_up(queue.finish()), sent.into_iter().map(Segment::frame).collect::<Vec<_>>());
}

#[test]
fn a_retransmission_or_an_overlap_is_never_merged_with_what_it_repeats() {
    let first = Segment::first(false, 0, 100);
    for shift in [-99, 0, 99] {
        let again = Segment { sequence: first.sequence.wrapping_add_signed(shift), ..first.next() };
        let frames = [first.frame(), again.frame()];
        assert_eq!(coalesce(&frames), unchanged(&frames));
    }
}
