//! The device's side of a virtqueue, split or packed.

use std::sync::Arc;

use crate::packed::PackedRing;
use crate::split::SplitRing;
use crate::{GuestBytes, GuestMemory, Head, RingError, RingFeatures, RingLayout, Window};

/// The most chains in one call of [`Queue::fill_plain`].
const PLAIN_BATCH: usize = 32;

enum Ring {
    Split(SplitRing),
    Packed(PackedRing),
}

/// A queue works in batches: [`fill`](Self::fill) checks chains into a private window, the device
/// looks at them and [`take`](Self::take)s the ones it can serve, and [`publish`](Self::publish)
/// shows the driver all completions with one store.
pub struct Queue {
    ring: Ring,
    window: Window,
    size: usize,
    in_order: bool,
}

// SAFETY: the pointers lead into the ring's memory, which any thread may use and which moves with
// them.
unsafe impl Send for Queue {}

impl Queue {
    /// `base` is as vhost-user gives it.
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
            Ring::Split(SplitRing::new(memory, layout, features, base)?)
        };
        Ok(Self { ring, window, size: layout.size as usize, in_order: features.in_order })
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
        self.window.ring_entries() >= self.size || !self.window.has_room()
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

    /// Removes the first chain from the window, and returns its head and writable length. The
    /// device owes the driver a [`complete`](Self::complete) for it.
    #[inline]
    pub fn take(&mut self) -> Option<(Head, u32)> {
        self.window.take(1).first().map(|chain| (chain.head, chain.writable_len))
    }

    /// Returns a chain to the driver, with `written` bytes in it, at the next `publish`.
    #[inline]
    pub fn complete(&mut self, head: Head, written: u32) {
        self.complete_all(std::iter::once((head, written)));
    }

    /// Passes `write` the chains at the front that are one writable buffer, until it declines one.
    /// Takes and completes the others with the lengths that it returned, and returns their count.
    #[inline(always)]
    pub fn fill_plain(&mut self, mut write: impl FnMut(GuestBytes<'_>) -> Option<u32>) -> usize {
        let (mut done, mut count) = ([(Head::default(), 0); PLAIN_BATCH], 0);
        for (entry, (head, room)) in done.iter_mut().zip(self.window.plain_writable()) {
            let Some(written) = write(room) else { break };
            *entry = (head, written);
            count += 1;
        }
        self.window.take(count);
        self.complete_all(done[..count].iter().copied());
        count
    }

    #[inline(always)]
    fn complete_all(&mut self, chains: impl Iterator<Item = (Head, u32)>) {
        match &mut self.ring {
            Ring::Split(ring) => ring.complete(chains),
            Ring::Packed(ring) => ring.complete(chains),
        }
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

    /// Shows the driver the new completions, and returns whether it wants an interrupt for them.
    #[inline]
    pub fn publish(&mut self) -> bool {
        match &mut self.ring {
            Ring::Split(ring) => ring.publish(),
            Ring::Packed(ring) => ring.publish(),
        }
    }

    /// Tells the driver that we are polling.
    pub fn suppress_kicks(&mut self) {
        match &mut self.ring {
            Ring::Split(ring) => ring.suppress_kicks(),
            Ring::Packed(ring) => ring.suppress_kicks(),
        }
    }

    /// Asks for a kick at the next chain. Returns false if one came first, and may bring no kick.
    #[must_use]
    pub fn request_kick(&mut self) -> bool {
        match &mut self.ring {
            Ring::Split(ring) => ring.request_kick(),
            Ring::Packed(ring) => ring.request_kick(),
        }
    }
}
