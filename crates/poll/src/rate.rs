//! A limit on a rate, which tasks on several pollers can share without a lock.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A user that has been quiet may use this much time's worth at once.
const BURST: Duration = Duration::from_millis(100);

/// Use is paid for afterwards, so that nothing is too large to pass. The debt delays what follows.
pub struct RateLimit {
    nanos_per_unit: f64,
    birth: Instant,
    /// When all use so far is paid for, in nanoseconds from `birth`.
    paid_at: AtomicU64,
}

impl RateLimit {
    pub fn new(per_second: NonZeroU64, now: Instant) -> Self {
        Self { nanos_per_unit: 1e9 / per_second.get() as f64, birth: now, paid_at: 0.into() }
    }

    pub fn charge(&self, units: u64, now: Instant) {
        self.paid_at.fetch_max(now.duration_since(self.birth).as_nanos() as u64, Relaxed);
        self.paid_at.fetch_add((units as f64 * self.nanos_per_unit).round() as u64, Relaxed);
    }

    /// The earliest time at which more may pass.
    pub fn opens_at(&self) -> Instant {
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
