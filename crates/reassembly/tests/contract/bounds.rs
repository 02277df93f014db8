//! How long, and how much, the coalescer holds.

use std::time::{Duration, Instant};

use gangway_packet::{Capabilities, Offload};
use gangway_reassembly::{Coalescer, Rules};

use crate::frames::*;
use crate::guest::Void;
use crate::queue::*;

#[test]
fn a_push_ends_the_wait_and_a_new_flow_never_waits_past_50_microseconds() {
    let (mut queue, first) = (Queue::new(), Segment::first(false, 0, 100));
    queue.push(&Segment { psh: true, ..first }.frame());
    assert_eq!(queue.delivered.len(), 1);
    queue.push(&first.frame());
    queue.push(&Segment { psh: true, ..first.next() }.frame());
    assert_eq!(queue.delivered.len(), 2);
    queue.push(&first.frame());
    queue.wait(49);
    queue.push(&first.next().frame());
    assert_eq!(queue.delivered.len(), 2);
    queue.wait(1);
    assert_eq!(queue.delivered.len(), 3);
}

#[test]
fn new_rules_hold_from_the_next_segment_and_lose_nothing() {
    let frames = stream(Segment::first(true, 0, 1000), 14);
    let rules =
        Rules { max_segments: 4, ..Rules::default() }.with_fixed_hold(Duration::from_micros(500));
    let mut queue = Queue::new();
    frames[..5].iter().for_each(|frame| queue.push(frame));
    queue.set_rules(rules);
    frames[5..11].iter().for_each(|frame| queue.push(frame));
    queue.wait(499);
    frames[11..12].iter().for_each(|frame| queue.push(frame));
    queue.set_rules(Rules { enabled: false, ..rules });
    frames[12..].iter().for_each(|frame| queue.push(frame));
    let counts: Vec<_> = queue.delivered.iter().map(|(_, frame)| frame.len() / 1000).collect();
    assert_eq!(counts, [5, 4, 3, 1, 1]);
    assert_eq!(cut_up(queue.finish()), frames);
}

#[test]
fn the_oldest_flow_leaves_for_the_1025th_or_when_a_mebibyte_is_held() {
    for (len, room) in [(400, 1024), (8192 - 54, 128)] {
        let frame = |port| Segment { port, ..Segment::first(false, 0, len) }.frame();
        let mut queue = Queue::new();
        (0..room).for_each(|port| queue.push(&frame(port)));
        assert_eq!(queue.delivered.len(), 0);
        (room..room + 3).for_each(|port| queue.push(&frame(port)));
        assert_eq!(queue.delivered, unchanged(&[0, 1, 2].map(frame)));
    }
}

#[test]
fn a_thousand_flows_that_take_turns_are_each_merged() {
    let flows = || (0..1024).map(|port| Segment { port, ..Segment::first(port % 2 == 0, 0, 400) });
    let frames: Vec<_> = flows().chain(flows().map(Segment::next)).map(Segment::frame).collect();
    assert_eq!(coalesce(&frames).len(), 1024);
}

#[test]
fn nothing_is_allocated_however_many_flows_pass() {
    let turn = |flows: u16, number: usize| {
        let first =
            Segment { port: (number % usize::from(flows)) as u16, ..Segment::first(false, 0, 300) };
        segments(first, 1 + number / usize::from(flows) % 5).pop().unwrap().frame()
    };
    let frames: Vec<_> = [1, 7, 700, 10_000]
        .iter()
        .flat_map(|&flows| (0..30_000).map(move |number| turn(flows, number)))
        .collect();
    let mut coalescer = Coalescer::new(Capabilities::ALL, Rules::default());
    let (mut now, mut void) = (Instant::now(), Void::default());
    let allocations = allocation_counter::measure(|| {
        for frame in frames.iter().cycle().take(1_000_000) {
            let _ = coalescer.push(now, Offload::default(), &frame[..], &mut void);
            now += Duration::from_nanos(40);
            coalescer.flush_due(now, &mut void);
        }
    });
    assert_eq!(allocations.count_total, 0);
    assert!(void.merged > 1000);
}
