//! Times a queue's requests, with one look at the clock for all that end in a turn.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::{Latencies, Tally};

/// In nanoseconds since the queue's start.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Times {
    /// When the request was first seen in the ring.
    seen: u64,
    /// When it was taken, after any wait for a rate limit or a slot.
    pub(crate) admitted: u64,
}

pub(crate) struct RequestClock {
    origin: Instant,
    /// The chains of the window, as runs that were seen at one time.
    waiting: VecDeque<(u64, usize)>,
    /// The requests that have ended since the last `collect`, as runs with the same times.
    ended: Vec<(Times, u64)>,
}

impl RequestClock {
    pub(crate) fn new() -> Self {
        Self { origin: Instant::now(), waiting: VecDeque::new(), ended: Vec::new() }
    }

    #[inline]
    pub(crate) fn nanos(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }

    pub(crate) fn time(&self, nanos: u64) -> Instant {
        self.origin + Duration::from_nanos(nanos)
    }

    /// So many chains have entered the window.
    #[inline]
    pub(crate) fn note_arrivals(&mut self, count: usize, now: Instant) {
        if count > 0 {
            self.waiting.push_back((self.nanos(now), count));
        }
    }

    /// The first chain leaves the window.
    #[inline]
    pub(crate) fn admit(&mut self, admitted: u64) -> Times {
        let Some((seen, count)) = self.waiting.front_mut() else {
            return Times { seen: admitted, admitted };
        };
        let times = Times { seen: *seen, admitted };
        *count -= 1;
        if *count == 0 {
            self.waiting.pop_front();
        }
        times
    }

    #[inline]
    pub(crate) fn note_end(&mut self, times: Times) {
        match self.ended.last_mut() {
            Some((last, count)) if *last == times => *count += 1,
            _ => self.ended.push((times, 1)),
        }
    }

    /// Counts the requests that have ended. `clock` is read only if there are any.
    #[inline]
    pub(crate) fn collect(
        &mut self,
        clock: impl FnOnce() -> Instant,
        tally: &mut Tally,
        latencies: &Latencies,
    ) {
        if self.ended.is_empty() {
            return;
        }
        let now = self.nanos(clock());
        for (Times { seen, admitted }, count) in self.ended.drain(..) {
            tally.request_nanos += count * (now - admitted);
            tally.latency_nanos += count * (now - seen);
            latencies.add(now - seen, count);
        }
    }
}
