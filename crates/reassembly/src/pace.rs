//! How long to wait for a flow's next segment.
//!
//! Every frame gets the rules' plain hold. A flow that has shown itself to be a steady stream can bear
//! more, since nobody waits for any one of its segments: it is held for as long as they keep coming.

use std::time::{Duration, Instant};

use crate::rules::Rules;

/// Flows that share an entry only lose each other the longer hold.
const ENTRIES: usize = 256;
/// Each segment earns its flow one credit. With so many, it is a stream: a new connection has left
/// its first flights behind, and most responses have ended.
const STREAM_CREDIT: i32 = 64;
const MOST_CREDIT: i32 = 1024;
/// A stream has stopped once so many of its usual gaps have passed.
const PATIENCE: u32 = 4;
/// The price of waiting in vain. The sender may itself be waiting, for an acknowledgement, and this
/// keeps what it loses to `PATIENCE` gaps in so many.
const PENALTY: i32 = 64;
/// The usual gap is an average over about so many segments.
const SMOOTHING: u32 = 16;
/// How often a guest that is behind is looked at.
const LOOK_INTERVAL: Duration = Duration::from_micros(10);

#[derive(Clone, Copy)]
pub(crate) struct Pace {
    key: u64,
    last_arrival: Instant,
    /// In nanoseconds.
    usual_gap: u32,
    credit: i32,
    /// The sender has not been found silent since `last_arrival`.
    is_unchecked: bool,
}

/// The paces of a queue's recent flows. They outlast the frames.
pub(crate) struct Paces(Box<[Option<Pace>; ENTRIES]>);

impl Paces {
    pub(crate) fn new() -> Self {
        Self(Box::new([None; ENTRIES]))
    }

    /// Notes segments of the flow with this key.
    #[inline(always)]
    pub(crate) fn count(&mut self, key: u64, segments: u16, now: Instant) {
        match &mut self.0[key as usize % ENTRIES] {
            Some(pace) if pace.key == key => pace.count(segments, now),
            other => {
                *other = Some(Pace {
                    key,
                    last_arrival: now,
                    usual_gap: 0,
                    credit: segments.into(),
                    is_unchecked: true,
                })
            }
        }
    }

    /// Is asked once the plain hold is over for a frame whose first segment came at `since`. Returns
    /// when to ask again, or `None` if the frame is to leave.
    pub(crate) fn prolong(
        &mut self,
        key: u64,
        since: Instant,
        now: Instant,
        rules: Rules,
        is_guest_behind: impl FnOnce() -> bool,
    ) -> Option<Instant> {
        let is_stream = |pace: &&mut Pace| pace.key == key && pace.credit >= STREAM_CREDIT;
        let pace = self.0[key as usize % ENTRIES].as_mut().filter(is_stream)?;
        let (ceiling, limit) = (since + Rules::STREAM_HOLD, since + rules.longest_hold);
        if now >= limit {
            return None;
        }
        let stopped_at = pace.last_arrival + pace.patience().max(rules.hold);
        // A poller that has been busy has not looked, and the next segments may well be there.
        let has_stopped = now >= stopped_at && !std::mem::take(&mut pace.is_unchecked);
        if now < ceiling && !has_stopped {
            return Some(stopped_at.max(now + Duration::from_nanos(1)).min(ceiling).min(limit));
        }
        if is_guest_behind() {
            return Some(limit.min(now + LOOK_INTERVAL));
        }
        if has_stopped && pace.patience() > rules.hold {
            pace.credit -= PENALTY;
        }
        None
    }
}

impl Pace {
    #[inline(always)]
    fn count(&mut self, segments: u16, now: Instant) {
        self.credit = MOST_CREDIT.min(self.credit + i32::from(segments));
        self.is_unchecked = true;
        // All segments of a batch come at one time.
        let mut gap = 0;
        if now != self.last_arrival {
            gap = (now - self.last_arrival).min(Rules::STREAM_HOLD).subsec_nanos();
            self.last_arrival = now;
        }
        let weight = u32::from(segments).max(SMOOTHING);
        self.usual_gap = (self.usual_gap * (weight - u32::from(segments)) + gap) / weight;
    }

    /// Zero for a flow so slow that the longest wait would gain it next to nothing.
    fn patience(&self) -> Duration {
        let patience = Duration::from_nanos(self.usual_gap.into()) * PATIENCE;
        if patience <= Rules::STREAM_HOLD { patience } else { Duration::ZERO }
    }
}
