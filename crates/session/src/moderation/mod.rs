//! Decides when a driver gets the interrupt that it has asked for. It does no I/O, and is told the time.
//!
//! Holding an interrupt back costs little for as long as the driver goes on without it. So a hold ends
//! when the ring stands still, and the next ones end a little before that point.

mod policy;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use policy::{Ending, Policy};

/// The ring stands still once this many of its usual gaps have passed.
const PATIENCE: u32 = 4;

/// The longest that a device may hold an interrupt back.
#[derive(Default)]
pub struct MaxDelay(AtomicU64);

impl MaxDelay {
    pub fn set(&self, delay: Duration) {
        self.0.store(delay.as_nanos() as u64, Relaxed);
    }

    pub(crate) fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }
}

struct Hold {
    start: Instant,
    max_delay: Duration,
    batches: u32,
    entries: u32,
    /// How far the ring had been taken at the last look, and since when.
    taken: u16,
    last_move: Instant,
}

pub(crate) struct Moderator {
    hold: Option<Hold>,
    policy: Policy,
    last_batch: Instant,
    /// The usual time between two moves of the ring, in the present run of holds.
    gap: Option<Duration>,
    /// A hold must leave the driver half of its ring.
    most_entries: u32,
}

impl Moderator {
    pub(crate) fn new(ring_size: u32, now: Instant) -> Self {
        Self {
            hold: None,
            policy: Policy::new(),
            last_batch: now,
            gap: None,
            most_entries: ring_size / 2,
        }
    }

    /// Is told of each batch that is published.
    #[inline]
    pub(crate) fn count(&mut self, now: Instant, entries: u32, max_delay: Duration) {
        // A longer pause says nothing about the driver's speed.
        self.policy
            .count(entries, (now - std::mem::replace(&mut self.last_batch, now)).min(max_delay));
    }

    #[inline]
    pub(crate) fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    /// The driver wants an interrupt. Returns whether that is held back.
    pub(crate) fn begin(&mut self, now: Instant, max_delay: Duration, taken: u16) -> bool {
        if max_delay.is_zero() || !self.policy.allows_hold(max_delay) {
            self.gap = None;
            return false;
        }
        self.hold =
            Some(Hold { start: now, max_delay, batches: 0, entries: 0, taken, last_move: now });
        true
    }

    fn gap(&self) -> Duration {
        self.gap.unwrap_or_else(|| self.policy.prompt_gap())
    }

    /// When the hold ends, unless the ring moves first.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let hold = self.hold.as_ref()?;
        Some((hold.start + hold.max_delay).min(hold.last_move + self.gap() * PATIENCE))
    }

    /// `entries` more have been published. Returns whether it is time for the interrupt. `is_wanted`
    /// says if the driver still wants one for so many entries, or has found them itself.
    pub(crate) fn follow(
        &mut self,
        now: Instant,
        entries: u32,
        taken: u16,
        is_wanted: impl FnOnce(u32) -> bool,
    ) -> bool {
        let usual = self.gap();
        let Some(hold) = &mut self.hold else { return false };
        hold.entries = hold.entries.saturating_add(entries);
        hold.batches += u32::from(entries > 0);
        if std::mem::replace(&mut hold.taken, taken) != taken {
            self.gap = Some((usual * 7 + (now - std::mem::replace(&mut hold.last_move, now))) / 8);
        }
        let (batches, delay, max_delay) = (hold.batches, now - hold.start, hold.max_delay);
        let is_full = batches >= self.policy.limit()
            || hold.entries >= self.most_entries
            || batches > 1 && delay >= max_delay;
        if !is_full && self.deadline().is_some_and(|deadline| now < deadline) {
            return false;
        }
        let is_wanted = is_wanted(self.release());
        let delay = if is_wanted { delay } else { Duration::ZERO };
        self.policy.learn(Ending { batches, delay, has_stalled: is_wanted && !is_full }, max_delay);
        is_wanted
    }

    /// Ends any hold, and returns the entries that it covers.
    pub(crate) fn release(&mut self) -> u32 {
        self.hold.take().map_or(0, |hold| hold.entries)
    }
}
