//! Limits on rates, which tasks on several pollers can share without a lock.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A user that has been quiet may use this much time's worth at once.
const BURST: Duration = Duration::from_millis(100);
/// A user that has reached its limit waits this much longer, so that its poller can sleep.
const REST: Duration = Duration::from_millis(2);

/// Limits on a count of things, and on their size.
pub struct Throttle([Option<RateLimit>; 2]);

impl Throttle {
    /// The rates are per second. `None` if there is nothing to enforce.
    pub fn new(count: Option<NonZeroU64>, size: Option<NonZeroU64>) -> Option<Self> {
        let limits = [count, size].map(|rate| Some(RateLimit::new(rate?, Instant::now())));
        count.or(size).map(|_| Self(limits))
    }

    pub fn charge(&self, count: u64, size: u64, now: Instant) {
        for (limit, units) in self.0.iter().zip([count, size]) {
            limit.iter().for_each(|limit| limit.charge(units, now));
        }
    }

    /// When more may pass, if that is not yet.
    pub fn closed_until(&self, now: Instant) -> Option<Instant> {
        self.0.iter().flatten().map(RateLimit::opens_at).max().filter(|&opening| opening > now)
    }
}

/// One queue's wait for a throttle. Afterwards it takes one thing whatever the other queues have
/// used meanwhile, so that they cannot starve it.
#[derive(Default)]
pub struct Pause(Option<Instant>);

impl Pause {
    pub fn new(throttle: Option<&Throttle>, now: Instant) -> Self {
        Self(throttle.and_then(|throttle| throttle.closed_until(now)).map(|at| at + REST))
    }

    #[inline]
    pub fn lasts(&mut self, now: Instant) -> bool {
        self.0.take_if(|end| *end <= now);
        self.0.is_some()
    }

    #[inline]
    pub fn end(&self) -> Option<Instant> {
        self.0
    }
}

/// Use is paid for afterwards, so that nothing is too large to pass. The debt delays what follows.
struct RateLimit {
    nanos_per_unit: f64,
    birth: Instant,
    /// When all use so far is paid for, in nanoseconds from `birth`.
    paid_at: AtomicU64,
}

impl RateLimit {
    fn new(per_second: NonZeroU64, now: Instant) -> Self {
        Self { nanos_per_unit: 1e9 / per_second.get() as f64, birth: now, paid_at: 0.into() }
    }

    fn charge(&self, units: u64, now: Instant) {
        self.paid_at.fetch_max(now.duration_since(self.birth).as_nanos() as u64, Relaxed);
        self.paid_at.fetch_add((units as f64 * self.nanos_per_unit).round() as u64, Relaxed);
    }

    /// The earliest time at which more may pass.
    fn opens_at(&self) -> Instant {
        self.birth + Duration::from_nanos(self.paid_at.load(Relaxed)).saturating_sub(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_user_gets_one_burst_and_then_the_rate_however_long_it_was_quiet() {
        for (rate, size) in [(1000, 1), (1_000_000, 1500), (1000, 500)] {
            let birth = Instant::now();
            let limit = RateLimit::new(NonZeroU64::new(rate).unwrap(), birth);
            let mut passed = 0;
            for now in (60_000..70_000).map(|millis| birth + Duration::from_millis(millis)) {
                while limit.opens_at() <= now {
                    limit.charge(size, now);
                    passed += size;
                }
            }
            assert!(passed.abs_diff(rate * 101 / 10) <= size, "{passed} at {rate} a second");
        }
    }
}
