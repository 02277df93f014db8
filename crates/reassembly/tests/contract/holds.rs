//! How the default hold follows a flow.

use std::time::Duration;

use gangway_packet::Capabilities;
use gangway_reassembly::Rules;

use crate::frames::*;
use crate::queue::*;

const PLAIN_HOLD: Duration = Duration::from_micros(50);

struct Sender(Segment);

impl Sender {
    fn new(port: u16) -> Self {
        Self(Segment { port, ..Segment::first(false, 0, 1000) })
    }

    /// Sends `count` segments, with a pause of `gap` µs before each.
    fn send(&mut self, queue: &mut Queue, count: usize, gap: u64) {
        for _ in 0..count {
            queue.wait(gap);
            self.0 = self.0.next();
            queue.push(&self.0.frame());
        }
    }
}

/// A queue that has seen enough of a sender with this gap, and has forgotten those frames.
fn settled(rules: Rules, gap: u64) -> (Queue, Sender) {
    let (mut queue, mut sender) = (Queue::with(Capabilities::ALL, rules), Sender::new(1));
    sender.send(&mut queue, 500, gap);
    queue.holds.clear();
    (queue, sender)
}

fn longest(queue: &Queue) -> Duration {
    *queue.holds.iter().max().unwrap()
}

#[test]
fn a_paced_stream_is_held_up_to_a_millisecond_and_a_slow_one_is_not() {
    for (gap, segments, hold) in [(10, 64, 630), (60, 17, 1000), (200, 5, 1000), (400, 1, 50)] {
        let (mut queue, mut sender) = settled(Rules::default(), gap);
        sender.send(&mut queue, 100 * segments, gap);
        assert_eq!((queue.holds.len(), longest(&queue).as_micros()), (100, hold), "{gap}");
    }
}

#[test]
fn streams_that_take_turns_are_each_held() {
    let frames = |_| {
        let (mut queue, mut senders) = (Queue::new(), [1, 2].map(Sender::new));
        for _ in 0..2000 {
            senders.iter_mut().for_each(|sender| sender.send(&mut queue, 1, 30));
        }
        assert!(longest(&queue) <= Rules::STREAM_HOLD);
        queue.holds.len()
    };
    // For one queue's secret seed in 256, the two share a pace.
    assert!((0..4).map(frames).min().unwrap() < 400);
}

#[test]
fn a_new_flow_gets_the_plain_hold_even_beside_a_stream_and_a_guest_that_is_behind() {
    let (mut queue, _) = settled(Rules::default(), 60);
    queue.wait(5000);
    queue.holds.clear();
    queue.is_behind = true;
    Sender::new(2).send(&mut queue, 60, 60);
    assert_eq!(longest(&queue), PLAIN_HOLD);
}

#[test]
fn the_end_of_a_streams_message_is_never_held() {
    let (mut queue, mut sender) = settled(Rules::default(), 60);
    queue.is_behind = true;
    sender.0.psh = true;
    sender.send(&mut queue, 1, 60);
    assert_eq!(queue.holds.len(), 1);
    let delivered = queue.delivered.len();
    assert_eq!(queue.finish().len(), delivered);
}

#[test]
fn a_stream_that_stops_is_delivered_after_a_few_of_its_gaps() {
    let (mut queue, mut sender) = settled(Rules::default(), 20);
    sender.send(&mut queue, 1, 20);
    let before = queue.delivered.len();
    queue.wait(100);
    assert_eq!(queue.delivered.len(), before + 1);
}

#[test]
fn a_sender_that_waits_for_each_acknowledgement_loses_under_a_tenth() {
    const ROUND_TRIP: u64 = 200;
    for window in [1, 2, 4, 10, 30] {
        let time = |rules| {
            let (mut queue, mut sender) = (Queue::with(Capabilities::ALL, rules), Sender::new(1));
            let start = queue.now;
            for _ in 0..1000 {
                let before = queue.delivered.len();
                sender.send(&mut queue, window, 0);
                while queue.delivered.len() == before {
                    queue.wait(1);
                }
                queue.wait(ROUND_TRIP);
            }
            queue.now - start
        };
        let fixed = time(Rules::default().with_fixed_hold(PLAIN_HOLD));
        assert!(time(Rules::default()) < fixed.mul_f64(1.1), "{window}");
    }
}

#[test]
fn a_stream_waits_for_a_guest_that_is_behind_but_not_past_the_longest_hold() {
    for (busy_time, hold) in [(2000, 2000), (9000, 4000)] {
        let (mut queue, mut sender) = settled(Rules::default(), 60);
        queue.wait(5000);
        queue.holds.clear();
        queue.is_behind = true;
        sender.send(&mut queue, 1, 0);
        queue.wait(busy_time);
        queue.is_behind = false;
        queue.wait(100);
        let expected = Duration::from_micros(hold)..=Duration::from_micros(hold + 10);
        assert!(expected.contains(&longest(&queue)), "{:?}", queue.holds);
    }
}

#[test]
fn a_busy_poller_does_not_take_its_own_delay_for_the_senders_silence() {
    let (mut queue, mut sender) = (Queue::new(), Sender::new(1));
    for _ in 0..100 {
        sender.send(&mut queue, 32, 0);
        queue.now += Duration::from_micros(299);
        queue.look_after(1);
    }
    assert!(queue.delivered.len() < 55, "{}", queue.delivered.len());
}

#[test]
fn an_explicit_hold_or_a_limit_bounds_every_hold() {
    let limited = Rules { longest_hold: Duration::from_micros(300), ..Rules::default() };
    for rules in [limited, Rules::default().with_fixed_hold(Duration::from_micros(20))] {
        let (mut queue, mut sender) = settled(rules, 60);
        queue.is_behind = true;
        sender.send(&mut queue, 500, 60);
        assert_eq!(longest(&queue), rules.longest_hold);
    }
}
