//! The device's side of a split virtqueue.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};

use crate::split::SplitRing;
use crate::walk::{Walked, Walker};
use crate::{GuestBytes, GuestMemory, RingError, RingLayout};

/// No further chain enters the window once it has this many buffers.
const MAX_WINDOW_SEGMENTS: usize = 4096;
/// EVENT_IDX has no off switch, so the event is kept half a lap ahead of the driver.
const EVENT_OUT_OF_REACH: u16 = 0x8000;
const EVENT_REFRESH_INTERVAL: u16 = 0x2000;

/// The negotiated features that change how a ring works.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingFeatures {
    pub indirect: bool,
    pub event_index: bool,
}

/// One request or buffer from the driver.
pub struct Chain<'a> {
    pub head: u16,
    pub readable: GuestBytes<'a>,
    pub writable: GuestBytes<'a>,
}

/// A queue works in batches: [`fill`](Self::fill) checks chains into a private window, the device
/// looks at them and [`take`](Self::take)s the ones it can serve, and [`publish`](Self::publish)
/// shows the driver all completions with one store.
pub struct SplitQueue {
    ring: SplitRing,
    event_index: bool,
    walker: Walker,
    /// The window is `chains[front..]`.
    chains: Vec<Walked>,
    front: usize,
    /// The position of the first chain that is not yet in the window.
    next_walk: u16,
    /// The available index at the last look. Its cache line is left alone until we catch up.
    known_available: u16,
    next_used: u16,
    published_used: u16,
    /// While kicks are off, `next_walk` at the time that the driver was last told so.
    suppressed_at: Option<u16>,
}

// SAFETY: the pointers lead into the ring's memory, which any thread may use and which moves with
// them.
unsafe impl Send for SplitQueue {}

impl SplitQueue {
    /// Starts at position `base` of the available ring, and where the used ring stands.
    pub fn new(
        memory: Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
        base: u16,
    ) -> Result<Self, RingError> {
        let ring = SplitRing::new(memory, layout)?;
        let used = ring.used_index();
        Ok(Self {
            ring,
            event_index: features.event_index,
            walker: Walker::new(features.indirect),
            chains: Vec::new(),
            front: 0,
            next_walk: base,
            known_available: base,
            next_used: used,
            published_used: used,
            suppressed_at: None,
        })
    }

    /// The position of the first chain that was not taken, where a successor would start.
    pub fn base(&self) -> u16 {
        self.next_walk.wrapping_sub(self.window_len() as u16)
    }

    #[inline]
    pub fn window_len(&self) -> usize {
        self.chains.len() - self.front
    }

    /// Whether waiting would add nothing to the window, unless some of it is taken first.
    pub fn window_is_full(&self) -> bool {
        let window = &self.chains[self.front..];
        let ring_entries: usize = window.iter().map(|chain| usize::from(chain.ring_entries)).sum();
        let segments =
            window.first().map_or(0, |first| self.walker.segments.len() - first.start as usize);
        ring_entries >= self.ring.size().into() || segments >= MAX_WINDOW_SEGMENTS
    }

    /// Adds up to `limit` chains to the window and returns how many. A malformed chain is an error
    /// only in a call that adds none, so that the chains before it are served.
    #[inline]
    pub fn fill(&mut self, limit: usize) -> Result<usize, RingError> {
        if self.ring.memory().was_truncated() {
            return Err(RingError::MemoryTruncated);
        }
        if self.unwalked() < limit {
            self.read_available_index()?;
        }
        match self.unwalked().min(limit) {
            0 => Ok(0),
            count => self.walk(count),
        }
    }

    #[inline]
    fn unwalked(&self) -> usize {
        self.known_available.wrapping_sub(self.next_walk).into()
    }

    #[inline]
    fn read_available_index(&mut self) -> Result<(), RingError> {
        let (from, to) = (self.base(), self.ring.available_index());
        let offered = usize::from(to.wrapping_sub(from));
        if offered > self.ring.size().into() || offered < self.window_len() {
            return Err(RingError::AvailableJumped { from, to });
        }
        self.known_available = to;
        Ok(())
    }

    fn walk(&mut self, count: usize) -> Result<usize, RingError> {
        self.forget_taken();
        for offset in 0..count as u16 {
            self.ring.prefetch_chain(self.next_walk.wrapping_add(offset));
        }
        self.ring.prefetch_used(self.next_used, count as u16);
        let mut added = 0;
        while added < count && self.walker.segments.len() < MAX_WINDOW_SEGMENTS {
            match self.walker.walk(&self.ring, self.ring.available_head(self.next_walk)) {
                Ok(chain) => self.chains.push(chain),
                Err(error) if added == 0 => return Err(error),
                Err(_) => break,
            }
            self.next_walk = self.next_walk.wrapping_add(1);
            added += 1;
        }
        if self
            .suppressed_at
            .is_some_and(|at| self.next_walk.wrapping_sub(at) >= EVENT_REFRESH_INTERVAL)
        {
            self.write_suppression();
        }
        Ok(added)
    }

    fn forget_taken(&mut self) {
        self.chains.drain(..self.front);
        self.front = 0;
        let stale =
            self.chains.first().map_or(self.walker.segments.len() as u32, |first| first.start);
        self.walker.segments.drain(..stale as usize);
        for chain in &mut self.chains {
            chain.start -= stale;
            chain.writable_start -= stale;
            chain.end -= stale;
        }
    }

    /// The chain at `index` in the window.
    #[inline(always)]
    pub fn chain(&self, index: usize) -> Option<Chain<'_>> {
        self.chains.get(self.front + index).map(|chain| self.view(chain))
    }

    /// The chains of the window, from the one at `index` on.
    #[inline]
    pub fn chains(&self, index: usize) -> impl Iterator<Item = Chain<'_>> {
        self.chains.iter().skip(self.front + index).map(|chain| self.view(chain))
    }

    #[inline(always)]
    fn view(&self, chain: &Walked) -> Chain<'_> {
        Chain {
            head: chain.head,
            readable: self.bytes(chain.start..chain.writable_start, chain.readable_len as usize),
            writable: self.bytes(chain.writable_start..chain.end, chain.writable_len as usize),
        }
    }

    /// The first `count` chains as one run. `None` if there are fewer, or one is partly readable.
    #[inline]
    pub fn writable_run(&self, count: usize) -> Option<GuestBytes<'_>> {
        let run = self.chains.get(self.front..self.front + count)?;
        let len = run.iter().try_fold(0, |len, chain| {
            (chain.readable_len == 0).then_some(len + chain.writable_len as usize)
        })?;
        Some(self.bytes(run.first()?.start..run.last()?.end, len))
    }

    #[inline(always)]
    fn bytes(&self, segments: Range<u32>, len: usize) -> GuestBytes<'_> {
        // With no panic in it, the compiler drops the half of a chain that a caller ignores.
        let segments = self
            .walker
            .segments
            .get(segments.start as usize..segments.end as usize)
            .unwrap_or_default();
        // SAFETY: the walker resolved every segment in this ring's memory.
        unsafe { GuestBytes::new(self.ring.memory(), segments, len) }
    }

    /// Removes the first chain from the window, and returns its head and writable length. The
    /// device owes the driver a [`complete`](Self::complete) for it.
    #[inline]
    pub fn take(&mut self) -> Option<(u16, u32)> {
        let chain = self.chains.get(self.front)?;
        self.front += 1;
        Some((chain.head, chain.writable_len))
    }

    /// Returns a chain to the driver, with `written` bytes in it, at the next `publish`.
    #[inline]
    pub fn complete(&mut self, head: u16, written: u32) {
        self.ring.set_used_element(self.next_used, head, written);
        self.next_used = self.next_used.wrapping_add(1);
    }

    /// Shows the driver the new completions, and returns whether it wants an interrupt for them.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let (old, new) = (self.published_used, self.next_used);
        if old == new {
            return false;
        }
        self.ring.set_used_index(new);
        self.published_used = new;
        // Either the driver sees the index, or we see that it went to sleep.
        fence(Ordering::SeqCst);
        if self.event_index {
            self.ring.used_event().wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(self.ring.available_flags()) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }

    /// Tells the driver that we are polling.
    pub fn suppress_kicks(&mut self) {
        if self.suppressed_at.is_none() {
            self.write_suppression();
        }
    }

    fn write_suppression(&mut self) {
        self.suppressed_at = Some(self.next_walk);
        if self.event_index {
            self.ring.set_available_event(self.next_walk.wrapping_add(EVENT_OUT_OF_REACH));
        } else {
            self.ring.set_used_flags(VRING_USED_F_NO_NOTIFY as u16);
        }
    }

    /// Asks for a kick at the next chain. Returns false if one came first, and may bring no kick.
    #[must_use]
    pub fn request_kick(&mut self) -> bool {
        self.suppressed_at = None;
        self.ring.set_used_flags(0);
        if self.event_index {
            self.ring.set_available_event(self.next_walk);
        }
        // Either the driver sees the request, or we see its chain.
        fence(Ordering::SeqCst);
        self.ring.available_index() == self.next_walk
    }
}
