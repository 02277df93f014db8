//! The device's side of a virtqueue, split or packed.

mod succession;

use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};

use crate::dirty::Tracker;
use crate::inflight::RecordId;
use crate::packed::PackedRing;
use crate::split::SplitRing;
use crate::{GuestBytes, GuestMemory, Head, Journal, RingError, RingFeatures, RingLayout, Window};

/// The most chains in one call of [`Queue::fill_plain`].
const PLAIN_BATCH: usize = 32;

enum Ring {
    Split(SplitRing),
    Packed(PackedRing),
}

impl Ring {
    #[inline(always)]
    fn complete(&mut self, chains: impl Iterator<Item = (Head, u32)>) {
        match self {
            Self::Split(ring) => ring.complete(chains),
            Self::Packed(ring) => ring.complete(chains),
        }
    }
}

/// Stands for a chain from its [`Queue::accept`] to its [`Queue::answer`].
#[derive(Clone, Copy)]
pub struct Receipt {
    head: Head,
    record: RecordId,
    /// Its key in the tracker, if there is one.
    noted: u32,
}

/// A queue works in batches: [`fill`](Self::fill) checks chains into a private window, the device
/// looks at them and takes the ones it can serve, and [`publish`](Self::publish)
/// shows the driver all completions with one store.
pub struct Queue {
    ring: Ring,
    window: Window,
    layout: RingLayout,
    in_order: bool,
    journal: Option<Journal>,
    tracker: Option<Box<Tracker>>,
}

// SAFETY: the pointers lead into the ring's memory, which any thread may use and which moves with
// them.
unsafe impl Send for Queue {}

impl Queue {
    /// `base` is as vhost-user gives it. Only a packed ring needs one.
    pub fn new(
        memory: Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
        base: u32,
    ) -> Result<Self, RingError> {
        let window = Window::new(Arc::clone(&memory), features);
        let ring = if features.packed {
            Ring::Packed(PackedRing::new(memory, layout, features, base)?)
        } else {
            Ring::Split(SplitRing::new(memory, layout, features)?)
        };
        Ok(Self { ring, window, layout, in_order: features.in_order, journal: None, tracker: None })
    }

    #[inline]
    fn used_position(&self) -> u16 {
        match &self.ring {
            Ring::Split(ring) => ring.used_position(),
            Ring::Packed(ring) => ring.used_position(),
        }
    }

    /// The position of the first chain that was not taken, where a successor would start.
    pub fn base(&self) -> u32 {
        match &self.ring {
            Ring::Split(ring) => ring.base(&self.window).into(),
            Ring::Packed(ring) => ring.base(&self.window),
        }
    }

    #[inline]
    pub fn window(&self) -> &Window {
        &self.window
    }

    /// Whether waiting would add nothing to the window, unless some of it is taken first.
    pub fn window_is_full(&self) -> bool {
        self.window.ring_entries() >= self.layout.size as usize || !self.window.has_room()
    }

    /// Adds up to `limit` chains to the window and returns how many. A malformed chain is an error
    /// only in a call that adds none, so that the chains before it are served.
    #[inline]
    pub fn fill(&mut self, limit: usize) -> Result<usize, RingError> {
        if self.window.walker.memory.was_truncated() {
            return Err(RingError::MemoryTruncated);
        }
        match &mut self.ring {
            Ring::Split(ring) => ring.fill(&mut self.window, limit),
            Ring::Packed(ring) => ring.fill(&mut self.window, limit),
        }
    }

    /// Removes the first chain from the window, for a device that completes chains in any order and
    /// at any time. A queue is used either this way or in order, as by
    /// [`complete_written`](Self::complete_written).
    #[inline]
    pub fn accept(&mut self) -> Option<Receipt> {
        let noted = self.tracker.as_mut().map_or(0, |tracker| tracker.note_chain(&self.window));
        let head = self.window.take(1).first()?.head;
        let record = match (&mut self.journal, &mut self.ring) {
            (None, _) => None,
            (Some(journal), Ring::Split(_)) => journal.add(None, [head.id.into(), 0]),
            (Some(journal), Ring::Packed(ring)) => (0..head.ring_entries)
                .fold(None, |chain, _| journal.add(chain, ring.accept_descriptor())),
        };
        Some(Receipt { head, record, noted })
    }

    /// Returns an accepted chain to the driver, with `written` bytes in it, at the next `publish`.
    #[inline]
    pub fn answer(&mut self, receipt: Receipt, written: u32) {
        if let Some(tracker) = &mut self.tracker {
            tracker.mark_noted(receipt.noted);
        }
        if let Some(journal) = &mut self.journal {
            journal.stamp(receipt.record);
        }
        self.complete(receipt.head, written);
    }

    /// Returns a chain to the driver, with `written` bytes in it, at the next `publish`.
    #[inline]
    pub fn complete(&mut self, head: Head, written: u32) {
        self.ring.complete(std::iter::once((head, written)));
    }

    /// Passes `write` the chains at the front that are one writable buffer, until it declines one.
    /// Takes and completes the others with the lengths that it returned, and returns their count.
    #[inline(always)]
    pub fn fill_plain(&mut self, mut write: impl FnMut(GuestBytes<'_>) -> Option<u32>) -> usize {
        let (mut done, mut count) = ([(Head::default(), 0); PLAIN_BATCH], 0);
        for (entry, (head, room)) in done.iter_mut().zip(self.window.plain_writable_chains()) {
            let Some(written) = write(room) else { break };
            *entry = (head, written);
            count += 1;
        }
        if let Some(tracker) = &self.tracker {
            tracker.mark_chains(&self.window, count);
        }
        self.window.take(count);
        self.ring.complete(done[..count].iter().copied());
        count
    }

    /// Takes and completes the first `count` chains, into which `len` bytes have been written, so that
    /// all but the last are full.
    #[inline(always)]
    pub fn complete_written(&mut self, count: usize, mut len: u32) {
        if let Some(tracker) = &self.tracker {
            tracker.mark_chains(&self.window, count);
        }
        let chains = self.window.take(count).iter().map(|chain| {
            let written = len.min(chain.writable_len);
            len -= written;
            (chain.head, written)
        });
        self.ring.complete(chains);
    }

    /// Takes and completes the first `count` chains, to which nothing was written.
    #[inline]
    pub fn complete_read(&mut self, count: usize) {
        let heads = self.window.take(count).iter().map(|chain| chain.head);
        let Some(last) = heads.clone().next_back() else { return };
        match &mut self.ring {
            Ring::Split(ring) if self.in_order => ring.complete_batch(last, heads.len()),
            Ring::Split(ring) => ring.complete(heads.map(|head| (head, 0))),
            Ring::Packed(ring) if self.in_order => {
                let ring_entries = heads.map(|head| head.ring_entries).sum();
                ring.complete(std::iter::once((Head { ring_entries, ..last }, 0)));
            }
            Ring::Packed(ring) => ring.complete(heads.map(|head| (head, 0))),
        }
    }

    /// Shows the driver the new completions, and returns how many entries of the ring they take.
    #[inline]
    pub fn publish(&mut self) -> u32 {
        let entries = match &mut self.ring {
            Ring::Split(ring) => ring.publish(),
            Ring::Packed(ring) => ring.publish(),
        };
        if entries == 0 {
            return 0;
        }
        let position = self.used_position();
        if let Some(journal) = &mut self.journal {
            journal.confirm(position);
        }
        self.mark_ring();
        entries
    }

    /// Whether the driver, as of now, wants an interrupt for the last `entries` that were published.
    #[inline]
    pub fn wants_interrupt(&self, entries: u32) -> bool {
        // Either the driver sees the completions, or we see that it went to sleep.
        fence(SeqCst);
        // It has taken all that is older than a lap.
        match (&self.ring, entries.min(self.layout.size)) {
            (_, 0) => false,
            (Ring::Split(ring), entries) => ring.wants_interrupt(entries),
            (Ring::Packed(ring), entries) => ring.wants_interrupt(entries),
        }
    }

    /// Whether the driver has asked for an interrupt at the very next completion, as one does that has
    /// seen all the others.
    #[inline]
    pub fn awaits_next(&self) -> bool {
        match &self.ring {
            Ring::Split(ring) => ring.awaits_next(),
            Ring::Packed(ring) => ring.awaits_next(),
        }
    }

    #[inline]
    pub fn size(&self) -> u32 {
        self.layout.size
    }

    /// Changes whenever a chain is taken.
    #[inline]
    pub fn taken(&self) -> u16 {
        self.base() as u16
    }

    /// Tells the driver that we are polling.
    pub fn suppress_kicks(&mut self) {
        match &mut self.ring {
            Ring::Split(ring) => ring.suppress_kicks(),
            Ring::Packed(ring) => ring.suppress_kicks(),
        }
        self.mark_ring();
    }

    /// Asks for a kick at the next chain. Returns false if one came first, and may bring no kick.
    #[must_use]
    pub fn request_kick(&mut self) -> bool {
        let is_empty = match &mut self.ring {
            Ring::Split(ring) => ring.request_kick(),
            Ring::Packed(ring) => ring.request_kick(),
        };
        self.mark_ring();
        is_empty
    }

    #[inline]
    fn mark_ring(&self) {
        if let Some(tracker) = &self.tracker {
            tracker.mark_ring();
        }
    }
}
