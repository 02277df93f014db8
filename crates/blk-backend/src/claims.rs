//! Keeps writes in order where they share a block that one of them only partly covers.
//!
//! Such a write reads the block and writes all of it back. It would undo whatever came between.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use crate::waiters::Waiters;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClaimId(u64);

struct Claim {
    id: ClaimId,
    blocks: Range<u64>,
    is_partial: bool,
}

#[derive(Default)]
pub(crate) struct Claims(Mutex<State>);

#[derive(Default)]
struct State {
    /// In the order of their arrival.
    claims: VecDeque<Claim>,
    made: u64,
    partial: usize,
    waiters: Waiters,
}

impl State {
    fn position(&self, id: ClaimId) -> usize {
        self.claims.partition_point(|claim| claim.id < id)
    }
}

impl Claims {
    /// Joins the line for `bytes`, of a store with blocks of `block_len`.
    pub(crate) fn make(&self, bytes: Range<u64>, block_len: u64) -> ClaimId {
        let is_partial = !(bytes.start | bytes.end).is_multiple_of(block_len);
        let blocks = bytes.start / block_len..bytes.end.div_ceil(block_len);
        let mut state = self.state();
        state.made += 1;
        state.partial += usize::from(is_partial);
        let id = ClaimId(state.made);
        state.claims.push_back(Claim { id, blocks, is_partial });
        id
    }

    /// If not, `waker` is used when that may have changed.
    pub(crate) fn is_granted(&self, id: ClaimId, waker: &Waker) -> bool {
        let mut state = self.state();
        let position = state.position(id);
        let own = &state.claims[position];
        let is_in_the_way = |other: &Claim| {
            (own.is_partial || other.is_partial)
                && own.blocks.start < other.blocks.end
                && other.blocks.start < own.blocks.end
        };
        let must_wait = state.partial > 0 && state.claims.range(..position).any(is_in_the_way);
        if must_wait {
            state.waiters.add(waker);
        }
        !must_wait
    }

    pub(crate) fn release(&self, id: ClaimId) {
        let mut state = self.state();
        let position = state.position(id);
        let was_partial = state.claims.remove(position).is_some_and(|claim| claim.is_partial);
        state.partial -= usize::from(was_partial);
        state.waiters.wake_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_partial_write_and_its_neighbours_in_a_block_take_turns() {
        let claims = Claims::default();
        let ids = [0..8192, 0..4096, 512..1024, 0..4096, 8192..8704, 4096..8192]
            .map(|bytes| claims.make(bytes, 4096));
        let is_granted = |id| claims.is_granted(id, Waker::noop());
        assert_eq!(ids.map(is_granted), [true, true, false, false, true, true]);
        claims.release(ids[1]);
        assert!(!is_granted(ids[2]));
        claims.release(ids[0]);
        assert!(is_granted(ids[2]) && !is_granted(ids[3]));
        claims.release(ids[2]);
        assert!(is_granted(ids[3]));
    }
}
