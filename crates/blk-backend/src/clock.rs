//! Adds up how long requests take, with one look at the time for all that end in a turn.

use std::time::{Duration, Instant};

pub(crate) struct RequestClock {
    origin: Instant,
    /// The requests that have ended since the last `collect`, and the sum of their starts.
    ended: u64,
    starts: u64,
}

impl RequestClock {
    pub(crate) fn new() -> Self {
        Self { origin: Instant::now(), ended: 0, starts: 0 }
    }

    #[inline]
    pub(crate) fn nanos(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }

    pub(crate) fn time(&self, nanos: u64) -> Instant {
        self.origin + Duration::from_nanos(nanos)
    }

    #[inline]
    pub(crate) fn note_end(&mut self, start: u64) {
        self.ended += 1;
        self.starts = self.starts.wrapping_add(start);
    }

    /// The nanoseconds that those requests have taken together.
    #[inline]
    pub(crate) fn collect(&mut self) -> u64 {
        match std::mem::take(&mut self.ended) {
            0 => 0,
            ended => ended
                .wrapping_mul(self.nanos(Instant::now()))
                .wrapping_sub(std::mem::take(&mut self.starts)),
        }
    }
}
