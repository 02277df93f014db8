//! Tells a VMM that migrates its guest which pages we have written.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use slab::Slab;

use crate::words::SharedWords;
use crate::{GuestMemory, MemoryError, Window};

const PAGE_LEN: u64 = 4096;

/// One bit for each page of guest addresses.
pub struct DirtyLog {
    words: SharedWords,
    pages: u64,
}

impl DirtyLog {
    pub fn map(file: File, offset: u64, len: u64) -> Result<Self, MemoryError> {
        Ok(Self { words: SharedWords::map(file, offset, len)?, pages: 8 * len })
    }

    pub fn covers(&self, memory: &GuestMemory) -> bool {
        memory.ranges().all(|range| range.end.div_ceil(PAGE_LEN) <= self.pages)
    }

    pub fn mark_all(&self, memory: &GuestMemory) {
        self.mark(memory.ranges());
    }

    /// Call it after the writes.
    fn mark(&self, ranges: impl IntoIterator<Item = Range<u64>>) {
        // A bit that is seen set is then cleared, and its page copied, only after the writes.
        fence(SeqCst);
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let (mut page, end) =
                (range.start / PAGE_LEN, range.end.div_ceil(PAGE_LEN).min(self.pages));
            while page < end {
                let count = (64 - page % 64).min(end - page);
                let bits = (u64::MAX >> (64 - count) << (page % 64)).to_le();
                let word = &self.words[(page / 64) as usize];
                if word.load(Relaxed) & bits != bits {
                    word.fetch_or(bits, Relaxed);
                }
                page += count;
            }
        }
    }
}

/// Marks what one queue writes. Buffers count as written whole.
pub(crate) struct Tracker {
    log: Arc<DirtyLog>,
    /// The parts of the ring that we write.
    pub(crate) ring: Vec<Range<u64>>,
    /// The writable buffers of the requests in flight.
    pending: Slab<Vec<Range<u64>>>,
}

impl Tracker {
    pub(crate) fn new(log: Arc<DirtyLog>, ring: Vec<Range<u64>>) -> Box<Self> {
        Box::new(Self { log, ring, pending: Slab::new() })
    }

    #[cold]
    pub(crate) fn mark_ring(&self) {
        self.log.mark(self.ring.iter().cloned());
    }

    /// For the first `count` chains.
    #[cold]
    pub(crate) fn mark_chains(&self, window: &Window, count: usize) {
        self.log.mark(window.writable_ranges(count));
    }

    /// Notes the first chain, and returns its key for `mark_noted`.
    #[cold]
    pub(crate) fn note_chain(&mut self, window: &Window) -> u32 {
        self.pending.insert(window.writable_ranges(1).collect()) as u32
    }

    #[cold]
    pub(crate) fn mark_noted(&mut self, key: u32) {
        self.log.mark(self.pending.try_remove(key as usize).into_iter().flatten());
    }
}
