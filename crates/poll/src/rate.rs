//! Limits on rates, which tasks on several pollers can share without a lock.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A user that has been quiet may use this much time's worth at once.
const BURST: Duration = Duration::from_millis(100);
/// A user that has reached its limit waits this much longer, so that its poller can sleep.
const REST: Duration = Duration::from_millis(2);
/// How soon a waiting user notices that its limit has been raised.
const RECHECK: Duration = Duration::from_millis(250);

/// Limits on a count of things, and on their size.
pub struct Throttle {
    is_on: AtomicBool,
    limits: [RateLimit; 2],
}

impl Throttle {
    /// The rates are per second.
    pub fn new(count: Option<NonZeroU64>, size: Option<NonZeroU64>) -> Self {
        let throttle =
            Self { is_on: false.into(), limits: [Instant::now(); 2].map(RateLimit::new) };
        throttle.set(count, size);
        throttle
    }

    /// A change forgives all use so far.
    pub fn set(&self, count: Option<NonZeroU64>, size: Option<NonZeroU64>) {
        self.limits.iter().zip([count, size]).for_each(|(limit, rate)| limit.set(rate));
        self.is_on.store(count.or(size).is_some(), Relaxed);
    }

    /// Whether there is anything to enforce.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn charge(&self, count: u64, size: u64, now: Instant) {
        self.limits.iter().zip([count, size]).for_each(|(limit, units)| limit.charge(units, now));
    }

    /// When more may pass, if that is not yet.
    pub fn closed_until(&self, now: Instant) -> Option<Instant> {
        self.limits.iter().map(RateLimit::opens_at).max().filter(|&opening| opening > now)
    }
}

/// One queue's wait for a throttle. Afterwards it takes one thing whatever the other queues have
/// used meanwhile, so that they cannot starve it.
#[derive(Default)]
pub struct Pause(Option<Instant>);

impl Pause {
    pub fn new(throttle: &Throttle, now: Instant) -> Self {
        Self(throttle.closed_until(now).map(|at| at + REST))
    }

    #[inline]
    pub fn lasts(&mut self, throttle: &Throttle, now: Instant) -> bool {
        self.0.take_if(|end| {
            *end <= now || *end > now + REST && throttle.closed_until(now).is_none()
        });
        self.0.is_some()
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// When to ask again whether it lasts.
    pub fn alarm(&self) -> Option<Instant> {
        self.0.map(|end| end.min(Instant::now() + RECHECK))
    }
}

/// Use is paid for afterwards, so that nothing is too large to pass. The debt delays what follows.
struct RateLimit {
    /// The bits of an `f64`, which is zero for no limit.
    nanos_per_unit: AtomicU64,
    birth: Instant,
    /// When all use so far is paid for, in nanoseconds from `birth`.
    paid_at: AtomicU64,
}

impl RateLimit {
    fn new(now: Instant) -> Self {
        Self { nanos_per_unit: 0.into(), birth: now, paid_at: 0.into() }
    }

    fn set(&self, per_second: Option<NonZeroU64>) {
        let price = per_second.map_or(0.0, |rate| 1e9 / rate.get() as f64).to_bits();
        if self.nanos_per_unit.swap(price, Relaxed) != price {
            self.paid_at.store(0, Relaxed);
        }
    }

    fn charge(&self, units: u64, now: Instant) {
        let price = f64::from_bits(self.nanos_per_unit.load(Relaxed));
        if price > 0.0 {
            self.paid_at.fetch_max(now.duration_since(self.birth).as_nanos() as u64, Relaxed);
            self.paid_at.fetch_add((units as f64 * price).round() as u64, Relaxed);
        }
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
            let limit = RateLimit::new(birth);
            limit.set(NonZeroU64::new(rate));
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
