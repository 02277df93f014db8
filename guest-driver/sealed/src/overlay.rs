//! The changes since the last checkpoint, which take precedence over the map.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use crate::cipher::Pointer;
use crate::pool::Pool;

#[derive(Clone)]
pub enum Change {
    Write(u64, Pointer),
    Discard(Range<u64>),
}

#[derive(Default)]
pub struct Overlay {
    /// Each is newer than any range in `discarded` that holds it.
    written: BTreeMap<u64, Pointer>,
    discarded: RangeSet<u64>,
    /// With those that later ones have undone.
    pub changes: usize,
}

impl Overlay {
    pub fn apply(&mut self, pool: &mut Pool, change: &Change) {
        self.changes += 1;
        match change {
            Change::Write(index, pointer) => {
                self.written.insert(*index, *pointer).inspect(|old| pool.retire(old));
            }
            Change::Discard(range) => {
                while let Some((&index, old)) = self.written.range(range.clone()).next() {
                    pool.retire(old);
                    self.written.remove(&index);
                }
                self.discarded.insert(range.clone());
            }
        }
    }

    pub fn find(&self, index: u64) -> Option<Pointer> {
        let discarded = || self.discarded.contains(&index).then_some(Pointer::NULL);
        self.written.get(&index).copied().or_else(discarded)
    }

    pub fn writes_in(&self, range: Range<u64>) -> impl Iterator<Item = (&u64, &Pointer)> {
        self.written.range(range)
    }

    /// They may reach beyond the range.
    pub fn discards_in(&self, range: Range<u64>) -> impl Iterator<Item = &Range<u64>> {
        self.discarded.overlapping(range)
    }
}
