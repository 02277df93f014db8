//! The promise, on random traffic.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use etherparse::{SlicedPacket, TcpSlice, TransportSlice};
use gangway_packet::{Capabilities, Checksum, Glance, flow_hash};
use gangway_reassembly::Rules;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::cutting::{TCP, cut};
use crate::frames::*;
use crate::guest::SCRIBBLE;
use crate::queue::*;

fn tcp(frame: &[u8]) -> TcpSlice<'_> {
    match SlicedPacket::from_ethernet(frame).unwrap().transport {
        Some(TransportSlice::Tcp(tcp)) => tcp,
        _ => panic!("not TCP"),
    }
}

fn port(frame: &[u8]) -> u16 {
    tcp(frame).source_port()
}

fn by_flow(frames: Vec<Vec<u8>>) -> HashMap<u16, Vec<Vec<u8>>> {
    let mut flows: HashMap<_, Vec<_>> = HashMap::new();
    frames.into_iter().for_each(|frame| flows.entry(port(&frame)).or_default().push(frame));
    flows
}

/// The segments of some flows as their senders made them, each with the pause that follows it.
fn traffic() -> impl Strategy<Value = Vec<(Segment, u64)>> {
    let step = (
        any::<u16>(),
        prop_oneof![16 => Just(1400usize), 2 => 0..1500usize, 1 => Just(8900)],
        prop::bool::weighted(0.05),
        prop::option::weighted(0.05, prop::sample::select(&ODDITIES[..])),
        prop_oneof![9 => 0..6u64, 1 => 0..200u64],
    );
    (prop_oneof![Just(1), 1..4u16, 1..40u16], vec(step, 1..300)).prop_map(|(flow_count, steps)| {
        let first = |port| Segment { port, ..Segment::first(port % 2 == 1, (port % 3) as u8, 0) };
        let mut flows: Vec<_> = (0..flow_count).map(first).collect();
        let advance = |(flow, len, psh, oddity, pause): (u16, _, _, Option<_>, _)| {
            let flow = &mut flows[usize::from(flow % flow_count)];
            // With no payload, the flipped bit would land in the header's options.
            *flow = Segment { len, psh, oddity: oddity.filter(|_| len > 0), ..flow.next() };
            (*flow, pause)
        };
        steps.into_iter().map(advance).collect()
    })
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    receiver: Capabilities,
    rules: Rules,
    /// Frames are opened in the guest's buffers from the start.
    is_calm: bool,
    room: usize,
    is_behind: bool,
    scribbles: bool,
}

fn queue() -> impl Strategy<Value = Setup> {
    let hold = prop::option::of((0..2000u64).prop_map(Duration::from_micros));
    let room = prop_oneof![3 => Just(usize::MAX), 1 => 0..20_000usize];
    (any::<[bool; 3]>(), prop_oneof![Just(64), 2..64u16], hold, room).prop_map(
        |([ecn, is_calm, is_behind], max_segments, hold, room)| {
            let rules = Rules { max_segments, ..Rules::default() };
            let rules = hold.map_or(rules, |hold| rules.with_fixed_hold(hold));
            let receiver = Capabilities { ecn, ..Capabilities::ALL };
            Setup { receiver, rules, is_calm, room, is_behind, scribbles: false }
        },
    )
}

/// Also checks that each frame, and each hold, is one that the receiver and its rules allow.
fn run(setup: Setup, traffic: &[(Segment, u64)]) -> Delivered {
    let Setup { receiver, rules, .. } = setup;
    let mut queue = Queue::with(receiver, rules);
    if setup.is_calm {
        queue = queue.calmed();
    }
    (queue.room, queue.is_behind, queue.scribbles) = (setup.room, setup.is_behind, setup.scribbles);
    for (segment, pause) in traffic {
        queue.push(&segment.frame());
        queue.wait(*pause);
    }
    queue.wait(rules.longest_hold.as_micros() as u64);
    let ceiling =
        if setup.is_behind { rules.longest_hold } else { Rules::STREAM_HOLD.max(rules.hold) };
    assert!(queue.holds.iter().all(|&hold| hold <= ceiling.min(rules.longest_hold)));
    for (offload, frame) in &queue.delivered {
        assert!(receiver.cover(offload) && frame.len() <= 65535);
        match offload.gso {
            Some(gso) => {
                let payload_len = frame.len() - usize::from(gso.header_len);
                let count = payload_len.div_ceil(gso.size.get().into());
                assert!((2..=rules.max_segments.into()).contains(&count));
            }
            None => assert_eq!(offload.checksum, Checksum::Unverified),
        }
    }
    std::mem::take(&mut queue.delivered)
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn every_flow_comes_out_as_it_went_in(queue in queue(), traffic in traffic()) {
        let sent = traffic.iter().map(|(segment, _)| segment.frame()).collect();
        prop_assert!(by_flow(cut_up(run(queue, &traffic))) == by_flow(sent));
    }

    #[test]
    fn a_network_that_reorders_repeats_and_loses_changes_no_segment_and_none_left_alone_overtakes(
        queue in queue(),
        mut traffic in traffic(),
        mishaps in vec((any::<prop::sample::Index>(), 1..10usize, 0..6u8), 0..60),
    ) {
        for (place, distance, kind) in mishaps {
            let at = place.index(traffic.len());
            let later = (at + distance).min(traffic.len() - 1);
            match kind {
                0 => traffic.insert(later, traffic[at]),
                1 if at > 0 => _ = traffic.remove(at),
                _ => traffic.swap(at, later),
            }
        }
        // For each flow, the frames that are yet to come out, by their time of arrival.
        let mut awaited: HashMap<u16, BTreeMap<usize, Vec<u8>>> = HashMap::new();
        for (arrival, (segment, _)) in traffic.iter().enumerate() {
            awaited.entry(segment.port).or_default().insert(arrival, segment.frame());
        }
        for frame in run(queue, &traffic) {
            let pieces = cut_up(vec![frame]);
            let flow = awaited.get_mut(&port(&pieces[0])).unwrap();
            prop_assert!(pieces.contains(flow.first_key_value().unwrap().1), "a frame overtook");
            for piece in pieces {
                let arrival = flow.iter().find(|(_, sent)| **sent == piece).map(|(arrival, _)| *arrival);
                prop_assert!(arrival.and_then(|arrival| flow.remove(&arrival)).is_some(), "a segment changed");
            }
        }
        prop_assert!(awaited.values().all(BTreeMap::is_empty), "a segment was lost");
    }

    #[test]
    fn a_guest_that_rewrites_its_buffers_changes_nothing_but_its_own_payload(
        queue in queue(),
        traffic in traffic(),
    ) {
        // Two flows may or may not share a pace, so only a fixed hold gives two runs the same frames.
        let queue = Setup { rules: queue.rules.with_fixed_hold(queue.rules.hold), ..queue };
        let honest = run(queue, &traffic);
        let hostile = run(Setup { scribbles: true, ..queue }, &traffic);
        prop_assert_eq!(honest.len(), hostile.len());
        for ((offload, frame), (hostile_offload, hostile_frame)) in honest.iter().zip(&hostile) {
            let headers_len = frame.len() - tcp(frame).payload().len();
            prop_assert_eq!((offload, frame.len()), (hostile_offload, hostile_frame.len()));
            prop_assert_eq!(&frame[..headers_len], &hostile_frame[..headers_len]);
            let payload = &hostile_frame[headers_len..];
            prop_assert!(frame == hostile_frame || payload.iter().all(|&byte| byte == SCRIBBLE));
        }
    }

    #[test]
    fn a_mangled_frame_is_delivered_as_it_is(
        (ipv6, tags) in (any::<bool>(), 0..3u8),
        changes in vec((0..100usize, any::<u8>()), 0..4),
        len in 0..400usize,
        size in 1..200u16,
    ) {
        let mut frame = Segment::first(ipv6, tags, 200).frame();
        changes.into_iter().for_each(|(at, value)| frame[at] = value);
        frame.truncate(len);
        flow_hash(&frame);
        let frames = [frame.clone(), frame.clone()];
        prop_assert_eq!(coalesce(&frames), unchanged(&frames));
        let _ = cut(frame, TCP, size);
    }

    #[test]
    fn a_glance_agrees_with_the_parser_and_passes_nothing_that_would_be_held(
        (ipv6, psh, len) in (any::<bool>(), any::<bool>(), prop_oneof![Just(0), 1..100usize]),
        changes in vec((12..74usize, prop_oneof![any::<u8>(), Just(17), Just(0x81)]), 0..3),
    ) {
        let mut frame = Segment { psh, ..Segment::first(ipv6, 0, len) }.frame();
        let is_untouched = changes.is_empty();
        for (at, value) in changes {
            frame.get_mut(at).into_iter().for_each(|byte| *byte = value);
        }
        let glance = frame.get(..Glance::len_for(frame.first_chunk().unwrap())).and_then(Glance::at);
        prop_assert!(glance.is_some() || !is_untouched);
        if let Some(glance) = glance {
            let mut queue = Queue::new();
            queue.push(&frame);
            prop_assert_eq!(glance.hash, flow_hash(&frame));
            prop_assert!(glance.is_unpushed_data || queue.delivered.len() == 1);
            prop_assert!(glance.is_unpushed_data == queue.delivered.is_empty() || !is_untouched);
        }
    }

    #[test]
    fn no_flipped_bit_is_lost_in_a_merge(
        (ipv6, tags) in (any::<bool>(), 0..3u8),
        (victim, place, bit) in (0..3usize, any::<prop::sample::Index>(), 0..8u8),
        is_calm in any::<bool>(),
    ) {
        let mut frames = stream(Segment::first(ipv6, tags, 60), 3);
        *place.get_mut(&mut frames[victim]) ^= 1 << bit;
        let mut queue = if is_calm { Queue::new().calmed() } else { Queue::new() };
        frames.iter().for_each(|frame| queue.push(frame));
        let mut pieces = cut_up(queue.finish());
        pieces.sort();
        frames.sort();
        prop_assert_eq!(pieces, frames);
    }
}
