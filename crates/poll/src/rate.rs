//! Limits on rates, which tasks on several pollers can share without a lock.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A user that has been quiet may use this much time's worth at once.
const BURST: Duration = Duration::from_millis(100);
/// A user that has reached its limit waits this much longer, so that its poller can sleep.
const REST: Duration = Duration::from_millis(2);
/// How soon a waiting user notices that its limit has been raised.
const RECHECK: Duration = Duration::from_millis(250);
/// A thing may pass before so much of its size is paid for. The debt delays what follows.
const SIZE_ON_CREDIT: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub count: u64,
    pub size: u64,
}

impl Cost {
    /// What is left of it once `paid` is taken off.
    #[must_use]
    pub fn beyond(self, paid: Self) -> Self {
        Self {
            count: self.count.saturating_sub(paid.count),
            size: self.size.saturating_sub(paid.size),
        }
    }
}

/// Limits on a count of things, and on their size.
pub struct Throttle {
    is_on: AtomicBool,
    /// Counts the changes.
    version: AtomicU64,
    count: RateLimit,
    size: RateLimit,
}

impl Throttle {
    /// The rates are per second.
    pub fn new(count: Option<NonZeroU64>, size: Option<NonZeroU64>) -> Self {
        Self::since(Instant::now(), count, size)
    }

    fn since(birth: Instant, count: Option<NonZeroU64>, size: Option<NonZeroU64>) -> Self {
        let [count_limit, size_limit] = [birth; 2].map(RateLimit::new);
        let throttle =
            Self { is_on: false.into(), version: 0.into(), count: count_limit, size: size_limit };
        throttle.set(count, size);
        throttle
    }

    /// A change forgives all use so far.
    pub fn set(&self, count: Option<NonZeroU64>, size: Option<NonZeroU64>) {
        if self.count.set(count) | self.size.set(size) {
            [&self.count, &self.size].into_iter().for_each(|limit| limit.paid_at.store(0, Relaxed));
            self.version.fetch_add(1, Relaxed);
        }
        self.is_on.store(count.or(size).is_some(), Relaxed);
    }

    /// Whether there is anything to enforce.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Returns the earliest time at which the thing should pass.
    pub fn charge(&self, cost: Cost, now: Instant) -> Instant {
        let by_count = self.count.charge(cost.count, 0, now);
        by_count.max(self.size.charge(cost.size, cost.size.saturating_sub(SIZE_ON_CREDIT), now))
    }

    /// Whether all that has been charged so far is within the limits.
    pub fn is_open(&self, now: Instant) -> bool {
        [&self.count, &self.size]
            .iter()
            .all(|limit| limit.opens_at(limit.paid_at.load(Relaxed)) <= now)
    }
}

/// One queue's way through a throttle. Its next thing is charged at once, and so has its place among
/// those of all queues: none is starved, and more queues get no more through.
pub struct Gate {
    throttle: Arc<Throttle>,
    booking: Option<Booking>,
    waited: Duration,
}

struct Booking {
    cost: Cost,
    /// Of the throttle.
    version: u64,
    /// The part of the wait that is still to come.
    wait: Range<Instant>,
}

impl Gate {
    pub fn new(throttle: Arc<Throttle>) -> Self {
        Self { throttle, booking: None, waited: Duration::ZERO }
    }

    /// Whether the thing at the head of the queue may pass. If so, it has been charged.
    #[inline]
    pub fn admit(&mut self, cost: Cost, now: Instant) -> bool {
        (self.booking.is_none() && !self.throttle.is_on()) || self.book(cost, now)
    }

    fn book(&mut self, cost: Cost, now: Instant) -> bool {
        if self.is_waiting(now) {
            return false;
        }
        // A guest can change a request while that waits in its ring.
        let is_covered =
            |booking: &mut Booking| matches!(cost.beyond(booking.cost), Cost { count: 0, size: 0 });
        if self.booking.take_if(is_covered).is_some() {
            return true;
        }
        self.cancel();
        let (version, time) =
            (self.throttle.version.load(Relaxed), self.throttle.charge(cost, now));
        self.booking = (time > now).then_some(Booking { cost, version, wait: now..time + REST });
        self.booking.is_none()
    }

    #[inline]
    pub fn is_waiting(&mut self, now: Instant) -> bool {
        let Some(Booking { wait, version, .. }) = &mut self.booking else { return false };
        let reached = now.clamp(wait.start, wait.end);
        self.waited += reached - std::mem::replace(&mut wait.start, reached);
        if *version != self.throttle.version.load(Relaxed) {
            self.booking = None;
        }
        self.is_closed()
    }

    /// As of the last look at the time.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.booking.as_ref().is_some_and(|booking| !booking.wait.is_empty())
    }

    /// When to ask again.
    pub fn alarm(&self) -> Option<Instant> {
        let Range { start, end } = self.booking.as_ref().filter(|_| self.is_closed())?.wait;
        Some(end.min(start + RECHECK))
    }

    /// The nanoseconds that it has been closed for since the last call.
    #[inline]
    pub fn take_wait(&mut self) -> u64 {
        std::mem::take(&mut self.waited).as_nanos() as u64
    }

    fn cancel(&mut self) {
        let version = self.throttle.version.load(Relaxed);
        if let Some(Booking { cost, .. }) = self.booking.take().filter(|it| it.version == version) {
            self.throttle.count.refund(cost.count);
            self.throttle.size.refund(cost.size);
        }
    }
}

/// A thing that is still waiting stays in its ring, and is charged again when the queue next runs.
impl Drop for Gate {
    fn drop(&mut self) {
        self.cancel();
    }
}

struct RateLimit {
    /// The bits of an `f64`, which is zero for no limit.
    nanos_per_unit: AtomicU64,
    birth: Instant,
    /// When all use so far is paid for, in nanoseconds from `birth`.
    paid_at: AtomicU64,
}

impl RateLimit {
    /// About a year. Even if every queue books that, nothing overflows.
    const MAX_PRICE: f64 = 3e16;

    fn new(now: Instant) -> Self {
        Self { nanos_per_unit: 0.into(), birth: now, paid_at: 0.into() }
    }

    /// Returns whether that is a change.
    fn set(&self, per_second: Option<NonZeroU64>) -> bool {
        let price = per_second.map_or(0.0, |rate| 1e9 / rate.get() as f64).to_bits();
        self.nanos_per_unit.swap(price, Relaxed) != price
    }

    fn price(&self, units: u64) -> u64 {
        (units as f64 * f64::from_bits(self.nanos_per_unit.load(Relaxed)))
            .min(Self::MAX_PRICE)
            .round() as u64
    }

    /// Returns when all earlier use, and `up_front` of these units, are within the limit.
    fn charge(&self, units: u64, up_front: u64, now: Instant) -> Instant {
        if self.nanos_per_unit.load(Relaxed) == 0 {
            return self.birth;
        }
        self.paid_at.fetch_max(now.duration_since(self.birth).as_nanos() as u64, Relaxed);
        self.opens_at(self.paid_at.fetch_add(self.price(units), Relaxed) + self.price(up_front))
    }

    fn refund(&self, units: u64) {
        let lower = |paid_at: u64| Some(paid_at.saturating_sub(self.price(units)));
        // It cannot fail, since there always is a new value.
        let _ = self.paid_at.fetch_update(Relaxed, Relaxed, lower);
    }

    fn opens_at(&self, paid_at: u64) -> Instant {
        self.birth + Duration::from_nanos(paid_at).saturating_sub(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Returns the size that each greedy queue gets through in `seconds`, after a long rest.
    fn pass(rate: u64, sizes: &[u64], seconds: u64) -> Vec<u64> {
        let birth = Instant::now();
        let throttle = Arc::new(Throttle::since(birth, None, NonZeroU64::new(rate)));
        let mut gates: Vec<_> = sizes.iter().map(|_| (Gate::new(throttle.clone()), 0)).collect();
        for now in (0..1000 * seconds).map(|millis| birth + Duration::from_millis(60_000 + millis))
        {
            for ((gate, passed), &size) in gates.iter_mut().zip(sizes) {
                while gate.admit(Cost { count: 1, size }, now) {
                    *passed += size;
                }
            }
        }
        gates.into_iter().map(|(_, passed)| passed).collect()
    }

    #[test]
    fn a_greedy_user_gets_one_burst_and_then_the_rate_however_long_it_was_quiet() {
        for (rate, size) in [(1000, 1), (1_000_000, 1500), (1000, 500)] {
            let passed = pass(rate, &[size], 10)[0];
            assert!(passed.abs_diff(rate * 101 / 10) <= size + rate / 250, "{passed} at {rate}");
        }
    }

    #[test]
    fn neither_many_queues_nor_a_huge_request_get_more_through() {
        assert_eq!(pass(MIB, &[MIB; 64], 4).iter().sum::<u64>(), 5 * MIB);
        assert_eq!([8, 10].map(|seconds| pass(MIB, &[10 * MIB], seconds)[0]), [0, 10 * MIB]);
    }

    #[test]
    fn queues_take_turns() {
        let passed = pass(MIB, &[4096; 8], 20);
        assert!(passed.iter().all(|&size| size > 2 * MIB), "{passed:?}");
    }

    #[test]
    fn a_booking_covers_no_more_than_was_booked_and_is_given_back() {
        let birth = Instant::now();
        let throttle = Arc::new(Throttle::since(birth, None, NonZeroU64::new(MIB)));
        let at = |seconds| birth + Duration::from_secs(seconds);
        let size = |mib| Cost { count: 1, size: mib * MIB };
        let mut gate = Gate::new(throttle.clone());
        assert!(!gate.admit(size(3), at(0)) && gate.is_waiting(at(1)));
        assert_eq!(gate.take_wait(), 1_000_000_000);
        assert!(!gate.admit(size(100), at(2)) && !throttle.is_open(at(50)));
        drop(gate);
        assert!(throttle.is_open(at(2)));
    }
}
