//! A queue's requests that have to be tried again. While there are any, later ones wait behind them,
//! and all go on one at a time, in the order of the ring.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gangway_poll::Transfer;

/// What a call has failed for want of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lack {
    Room,
    Thread,
}

const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct RetryLine {
    /// By the serial numbers of their requests.
    waiting: BTreeMap<u64, Box<Transfer>>,
    /// The tag of the one that has been let out, until it ends or comes back.
    on_trial: Option<usize>,
    /// The last failure, and when to try again. `None` while there is no line.
    setback: Option<(Lack, Instant)>,
    /// The queue is stopping, and nobody is let out any more.
    is_dissolved: bool,
}

impl RetryLine {
    #[inline]
    pub(crate) fn is_formed(&self) -> bool {
        self.setback.is_some()
    }

    pub(crate) fn lack(&self) -> Option<Lack> {
        self.setback.map(|(lack, _)| lack)
    }

    /// Whether the request with this tag has to [`join`](Self::join) before it may begin.
    #[inline]
    pub(crate) fn holds_up(&self, tag: usize) -> bool {
        self.is_formed() && self.on_trial != Some(tag)
    }

    pub(crate) fn join(&mut self, serial: u64, transfer: Box<Transfer>) {
        self.waiting.insert(serial, transfer);
    }

    pub(crate) fn defer(&mut self, serial: u64, transfer: Box<Transfer>, lack: Lack, now: Instant) {
        self.join(serial, transfer);
        // Whoever is on trial may be waiting for this one's claim.
        self.on_trial = None;
        self.setback = Some((lack, now + INTERVAL));
    }

    /// The request whose turn it is.
    #[inline]
    pub(crate) fn next(&mut self, now: Instant) -> Option<Box<Transfer>> {
        self.alarm().filter(|&time| time <= now)?;
        let (_, transfer) = self.waiting.pop_first()?;
        self.on_trial = Some(transfer.tag);
        Some(transfer)
    }

    /// Call it for every request that ends.
    #[inline]
    pub(crate) fn note_end(&mut self, tag: usize) {
        if self.on_trial.take_if(|on_trial| *on_trial == tag).is_some()
            && self.waiting.is_empty()
            && !self.is_dissolved
        {
            self.setback = None;
        }
    }

    #[inline]
    pub(crate) fn alarm(&self) -> Option<Instant> {
        let (_, time) = self.setback?;
        (self.on_trial.is_none() && !self.is_dissolved).then_some(time)
    }

    /// Gives up all who wait. Those who have not begun still have to join, so none gets ahead.
    pub(crate) fn dissolve(&mut self) -> impl Iterator<Item = Box<Transfer>> + use<> {
        self.is_dissolved = true;
        std::mem::take(&mut self.waiting).into_values()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::sync::Arc;

    use super::*;

    fn transfer(tag: usize) -> Box<Transfer> {
        Transfer::new(Arc::new(File::open("/dev/null").unwrap()), tag)
    }

    #[test]
    fn requests_go_on_one_at_a_time_and_in_order_however_they_came_back() {
        let (mut line, start) = (RetryLine::default(), Instant::now());
        let next =
            |line: &mut RetryLine, waits| line.next(start + waits * INTERVAL).map(|it| it.tag);
        line.defer(2, transfer(2), Lack::Room, start);
        assert!(line.holds_up(3));
        line.join(3, transfer(3));
        line.defer(1, transfer(1), Lack::Room, start);
        assert_eq!([0, 1, 1].map(|waits| next(&mut line, waits)), [None, Some(1), None]);
        assert!(!line.holds_up(1) && line.alarm().is_none());

        line.defer(1, transfer(1), Lack::Room, start + INTERVAL);
        assert_eq!(next(&mut line, 1), None);
        for tag in 1..=3 {
            assert_eq!((line.lack(), next(&mut line, 2)), (Some(Lack::Room), Some(tag)));
            line.note_end(tag);
        }
        assert!(!line.is_formed() && !line.holds_up(4));
    }

    #[test]
    fn nobody_gets_past_a_line_that_was_given_up() {
        let (mut line, start) = (RetryLine::default(), Instant::now());
        (1..=2).for_each(|tag| line.defer(tag as u64, transfer(tag), Lack::Room, start));
        assert_eq!(line.next(start + INTERVAL).unwrap().tag, 1);
        assert_eq!(line.dissolve().count(), 1);
        line.note_end(1);
        assert!(line.holds_up(3) && line.alarm().is_none());
    }
}
