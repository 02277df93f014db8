//! A driver and a device in simulated time, a microsecond a step. Each request is done at once.

use super::*;

const STEPS: u64 = 2_000_000;
/// What an interrupt takes from a confidential guest's CPU.
const EXIT: u64 = 3;

#[derive(Clone, Copy)]
struct Case {
    /// The driver makes a request after so long, as long as fewer than `depth` are unseen.
    gap: u64,
    depth: u64,
    /// Its requests come by a clock, and not as fast as its CPU can make them.
    is_paced: bool,
    /// From an interrupt until it has seen its completions.
    latency: u64,
    max_delay: u64,
    ring_size: u32,
}

const BULK: Case =
    Case { gap: 10, depth: 32, is_paced: false, latency: 15, max_delay: 1000, ring_size: 256 };

#[derive(Debug, Default)]
struct Outcome {
    requests: u64,
    interrupts: u64,
    held_requests: u64,
    longest_hold: u64,
}

fn simulate(case: Case) -> Outcome {
    let (origin, max_delay) = (Instant::now(), Duration::from_micros(case.max_delay));
    let (mut moderator, mut outcome) = (Moderator::new(case.ring_size, origin), Outcome::default());
    let (mut unseen, mut next_request, mut handler, mut hold_start) = (0, 0, None, 0);
    for step in 0..STEPS {
        let now = origin + Duration::from_micros(step);
        if handler.take_if(|time| *time == step).is_some() {
            unseen = 0;
            next_request = if case.is_paced { next_request } else { next_request.max(step) + EXIT };
        }
        let (is_new, mut is_due) = (unseen < case.depth && step >= next_request, false);
        if is_new {
            (unseen, next_request, outcome.requests) =
                (unseen + 1, step + case.gap, outcome.requests + 1);
            moderator.count(now, 1, max_delay);
            if handler.is_none() && !moderator.is_holding() {
                (is_due, hold_start) =
                    (!moderator.begin(now, max_delay, outcome.requests as u16), step);
            }
            outcome.held_requests += u64::from(moderator.is_holding());
        }
        if is_due || moderator.follow(now, is_new.into(), outcome.requests as u16, |_| true) {
            (handler, outcome.interrupts) = (Some(step + case.latency), outcome.interrupts + 1);
            outcome.longest_hold = outcome.longest_hold.max(step - hold_start);
        }
    }
    outcome
}

fn with_and_without(case: Case) -> [Outcome; 2] {
    [case, Case { max_delay: 0, ..case }].map(simulate)
}

#[test]
fn a_deep_queue_takes_few_interrupts_and_gets_more_done() {
    for (depth, latency) in [(16, 15), (32, 15), (128, 15), (32, 1)] {
        let [on, off] = with_and_without(Case { depth, latency, ..BULK });
        assert!(
            4 * on.interrupts <= off.interrupts && on.requests > off.requests,
            "{on:?} {off:?}"
        );
        assert_eq!(off.held_requests, 0);
    }
}

#[test]
fn a_shallow_queue_is_not_slowed() {
    for depth in 1..16 {
        let [on, off] = with_and_without(Case { depth, ..BULK });
        assert!(100 * on.requests >= 98 * off.requests, "depth {depth}: {on:?} {off:?}");
    }
}

#[test]
fn a_driver_that_waits_for_each_request_is_hardly_ever_held_up() {
    let outcome = simulate(Case { depth: 1, ..BULK });
    assert!(outcome.held_requests < outcome.requests / 900, "{outcome:?}");
}

#[test]
fn steady_traffic_is_batched_only_where_that_takes_little_time() {
    let [fast, slow] =
        [4, 50].map(|gap| simulate(Case { gap, is_paced: true, latency: 2, ..BULK }));
    assert!(fast.interrupts < fast.requests / 10, "{fast:?}");
    assert!(slow.held_requests < slow.requests / 25, "{slow:?}");
}

#[test]
fn the_bound_and_the_rings_size_end_a_hold() {
    assert_eq!(simulate(Case { max_delay: 60, ..BULK }).longest_hold, 60);
    assert_eq!(simulate(Case { ring_size: 8, ..BULK }).longest_hold, 30);
}
