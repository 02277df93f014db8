//! One queue's part of the inflight log. It is whole after every single store, so that the process
//! can die at any instruction.
//!
//! A record stands for a chain's entry in a split ring, or for one descriptor of a packed ring.
//! Completing a chain stamps its records with the number of the next batch. That batch counts once
//! the driver has been shown it, which the ring itself tells.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::words::SharedWords;

/// A cache line. Only its first word is used: the last batch, above the used position after it.
const HEADER_WORDS: usize = 8;
/// The stamp, the order, and two words from the ring.
const RECORD_WORDS: usize = 4;
/// Stamps that are no batch's number.
const FREE: u64 = 0;
const IN_FLIGHT: u64 = u64::MAX;

/// The last record of a chain, which leads to the others.
pub(crate) type RecordId = Option<u16>;

pub struct Journal {
    words: Arc<SharedWords>,
    start: usize,
    /// The last batch that the driver was shown.
    batch: u64,
    next_order: u64,
    /// By record, the one before it in its chain.
    links: Vec<RecordId>,
    free: Vec<u16>,
    /// Stamped, and needed until their batch is shown.
    leaving: Vec<u16>,
}

impl Journal {
    pub(super) fn words_for(ring_size: u16) -> usize {
        HEADER_WORDS + (RECORD_WORDS * usize::from(ring_size)).next_multiple_of(HEADER_WORDS)
    }

    pub(super) fn new(words: Arc<SharedWords>, start: usize, records: u16) -> Self {
        let (links, free) = (vec![None; records.into()], (0..records).rev().collect());
        Self { words, start, batch: 0, next_order: 0, links, free, leaving: Vec::new() }
    }

    /// One that no successor sees, for a device that may have to put chains back into its ring.
    pub fn private(ring_size: u16) -> Self {
        Self::new(Arc::new(SharedWords::private(Self::words_for(ring_size))), 0, ring_size)
    }

    pub(crate) fn has_unanswered(&self) -> bool {
        self.free.len() + self.leaving.len() < self.links.len()
    }

    #[inline]
    fn record(&self, id: u16) -> &[AtomicU64] {
        &self.words[self.start + HEADER_WORDS + RECORD_WORDS * usize::from(id)..][..RECORD_WORDS]
    }

    /// Hands `put_back` what an earlier process left unfinished, oldest first, and then forgets it.
    /// The ring's completions end at `position`, which is `used_since` an earlier one. Returns how
    /// many records there were, or `None` if they do not go with the ring.
    pub(crate) fn recover(
        &mut self,
        position: u16,
        used_since: impl FnOnce(u16) -> usize,
        put_back: impl FnOnce(&[[u64; 2]]) -> bool,
    ) -> Option<usize> {
        let header = self.words[self.start].load(Relaxed);
        self.batch = header >> 16;
        let read = |id| (id, [0, 1, 2, 3].map(|word| self.record(id)[word].load(Relaxed)));
        let mut open: Vec<(u16, [u64; RECORD_WORDS])> = (0..self.links.len() as u16)
            .map(read)
            .filter(|(_, [stamp, ..])| *stamp > self.batch)
            .collect();
        open.sort_by_key(|(_, [_, order, ..])| *order);

        let (shown, next_batch) = (used_since(header as u16), self.batch + 1);
        let stamped = open.iter().filter(|(_, [stamp, ..])| *stamp == next_batch).count();
        if shown > 0 && shown == stamped {
            open.retain(|(_, [stamp, ..])| *stamp != next_batch);
            self.confirm(position);
        }
        let entries: Vec<_> =
            open.iter().map(|&(_, [_, _, first, second])| [first, second]).collect();
        let fits = entries.is_empty() || (shown == 0 || shown == stamped) && put_back(&entries);
        // Newest first, so that those which are left still belong where they have been put.
        open.iter().rev().for_each(|&(id, _)| self.record(id)[0].store(FREE, Release));
        self.confirm(position);
        fits.then_some(entries.len())
    }

    /// Adds to the chain that ends with `earlier`. Only a driver that offers more than its ring
    /// holds can find the log full, and it is then on its own.
    #[inline]
    pub(crate) fn add(&mut self, earlier: RecordId, entry: [u64; 2]) -> RecordId {
        let Some(id) = self.free.pop() else { return earlier };
        let record = self.record(id);
        record[1].store(self.next_order, Relaxed);
        record[2].store(entry[0], Relaxed);
        record[3].store(entry[1], Relaxed);
        record[0].store(IN_FLIGHT, Release);
        self.next_order += 1;
        self.links[usize::from(id)] = earlier;
        Some(id)
    }

    #[inline]
    pub(crate) fn stamp(&mut self, mut chain: RecordId) {
        while let Some(id) = chain {
            self.record(id)[0].store(self.batch + 1, Release);
            self.leaving.push(id);
            chain = self.links[usize::from(id)];
        }
    }

    /// The driver has been shown all that is stamped, up to `position`.
    #[inline]
    pub(crate) fn confirm(&mut self, position: u16) {
        self.batch += 1;
        self.words[self.start].store(self.batch << 16 | u64::from(position), Release);
        self.free.append(&mut self.leaving);
    }
}
