//! What a copy of a running disk has yet to copy, and which of the guest's writes must wait for it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use rangemap::RangeSet;

use crate::waiters::Waiters;

const LEAST_CHUNK_LEN: u64 = 64 << 10;
/// Chunks grow with the disk, so that the set of them stays small.
const MOST_CHUNKS: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aim {
    /// The disk as it was at the start. A write waits until what it changes has been copied.
    Past,
    /// The image's file as it will be at the end. What a write has changed is copied again.
    Present,
}

pub(crate) struct Tracker {
    aim: Aim,
    pub(crate) chunk_len: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    left: RangeSet<u64>,
    left_len: u64,
    /// What writes are waiting for, in the order in which they came.
    wanted: VecDeque<Range<u64>>,
    /// With a brake, the bytes that the guest may still change. It earns half of what is copied.
    credit: Option<i64>,
    waiters: Waiters,
}

impl Tracker {
    /// The first `len` bytes are left to copy. There may come to be up to `most`.
    pub(crate) fn new(aim: Aim, len: u64, most: u64) -> Self {
        let chunk_len = (most / MOST_CHUNKS).next_power_of_two().max(LEAST_CHUNK_LEN);
        let tracker = Self { aim, chunk_len, state: Mutex::default() };
        tracker.add(&(0..len));
        tracker
    }

    fn chunks(&self, bytes: &Range<u64>) -> Range<u64> {
        bytes.start / self.chunk_len * self.chunk_len..bytes.end.next_multiple_of(self.chunk_len)
    }

    /// Whether a write to these bytes of the disk may begin. If not, `waker` is used when it may ask again.
    pub(crate) fn may_change(&self, bytes: &Range<u64>, waker: &Waker) -> bool {
        let (state, chunks) = (&mut *self.state(), self.chunks(bytes));
        let may = match (self.aim, &mut state.credit) {
            (Aim::Past, _) => bytes.is_empty() || !state.left.overlaps(&chunks),
            (Aim::Present, None) => true,
            (Aim::Present, Some(..0)) => false,
            (Aim::Present, Some(credit)) => {
                *credit -= (chunks.end - chunks.start) as i64;
                true
            }
        };
        if !may {
            state.waiters.add(waker);
        }
        if !may && self.aim == Aim::Past && !state.wanted.contains(&chunks) {
            state.wanted.push_back(chunks);
        }
        may
    }

    pub(crate) fn note_change(&self, bytes: &Range<u64>) {
        if self.aim == Aim::Present {
            self.add(bytes);
        }
    }

    pub(crate) fn add(&self, bytes: &Range<u64>) {
        let (mut state, chunks) = (self.state(), self.chunks(bytes));
        if !bytes.is_empty() {
            state.left_len += state.left.gaps(&chunks).map(|gap| gap.end - gap.start).sum::<u64>();
            state.left.insert(chunks);
        }
    }

    /// What to copy next: something that a write waits for, or else the first that is left from `position` on.
    pub(crate) fn next(&self, position: u64) -> Option<Range<u64>> {
        let state = &mut *self.state();
        let first_in = |bytes: &Range<u64>| {
            let found = state.left.overlapping(bytes).next()?;
            Some(found.start.max(bytes.start)..found.end.min(bytes.end))
        };
        while let Some(wanted) = state.wanted.front() {
            match first_in(wanted) {
                None => _ = state.wanted.pop_front(),
                found => return found,
            }
        }
        first_in(&(position..u64::MAX))
    }

    /// `chunks` must be a part of what [`next`](Self::next) has given.
    pub(crate) fn strike_off(&self, chunks: &Range<u64>) {
        let (state, len) = (&mut *self.state(), chunks.end - chunks.start);
        state.left.remove(chunks.clone());
        state.left_len = state.left_len.saturating_sub(len);
        state.credit =
            state.credit.map(|credit| credit.saturating_add_unsigned(len / 2).min(len as i64));
        state.waiters.wake_all();
    }

    /// With the brake on, what is left is sure to shrink.
    pub(crate) fn set_brake(&self, is_on: bool) {
        let mut state = self.state();
        state.credit = is_on.then_some(0);
        state.waiters.wake_all();
    }

    /// No write waits any more.
    pub(crate) fn give_up(&self) {
        std::mem::take(&mut *self.state()).waiters.wake_all();
    }

    pub(crate) fn left_len(&self) -> u64 {
        self.state().left_len
    }

    pub(crate) fn is_awaited(&self) -> bool {
        !self.state().waiters.is_empty()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: u64 = LEAST_CHUNK_LEN;

    #[test]
    fn what_writes_wait_for_is_copied_first_and_in_their_order() {
        let tracker = Tracker::new(Aim::Past, 10 * CHUNK, 10 * CHUNK);
        let may_change = |at| tracker.may_change(&(at..at + 1024), Waker::noop());
        assert_eq!([8 * CHUNK - 512, 2 * CHUNK].map(may_change), [false; 2]);
        for chunks in [7..9, 2..3, 0..2, 3..7, 9..10] {
            let next = tracker.next(0).unwrap();
            assert_eq!(next, chunks.start * CHUNK..chunks.end * CHUNK);
            tracker.strike_off(&next);
            assert!(may_change(8 * CHUNK - 512));
        }
        assert_eq!((tracker.next(0), tracker.left_len()), (None, 0));
    }

    #[test]
    fn under_the_brake_a_copy_catches_up_with_any_guest() {
        let (tracker, mut dice) =
            (Tracker::new(Aim::Present, 1000 * CHUNK, 0), fastrand::Rng::with_seed(1));
        tracker.set_brake(true);
        let (mut copied, mut writes) = (0, 0);
        while let Some(next) = tracker.next(0) {
            tracker.strike_off(&(next.start..next.start + CHUNK));
            copied += 1;
            let mut write = || Some(dice.u64(..1000 * CHUNK)).map(|at| at..at + 1);
            while let Some(bytes) = write().filter(|bytes| tracker.may_change(bytes, Waker::noop()))
            {
                tracker.note_change(&bytes);
                writes += 1;
            }
        }
        assert!(copied <= 2002 && writes >= copied / 2, "{copied} {writes}");
    }
}
