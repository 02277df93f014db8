//! The device's side of a split ring (virtio 1.2, section 2.7).

mod fields;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use fields::Fields;
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};

use crate::walk::{Head, Walked, Walker};
use crate::{GuestMemory, RingError, RingFeatures, RingLayout, Window};

/// EVENT_IDX has no off switch, so the event is kept half a lap ahead of the driver.
const EVENT_OUT_OF_REACH: u16 = 0x8000;
const EVENT_REFRESH_INTERVAL: u16 = 0x2000;

pub(crate) struct SplitRing {
    fields: Fields,
    event_index: bool,
    /// The position of the first chain that is not yet in the window.
    next_walk: u16,
    /// That of the first whose descriptor has not been prefetched.
    next_prefetch: u16,
    /// The available index at the last look. Its cache line is left alone until we catch up.
    known_available: u16,
    next_used: u16,
    published_used: u16,
    /// While kicks are off, `next_walk` at the time that the driver was last told so.
    suppressed_at: Option<u16>,
}

impl SplitRing {
    /// Starts where the used ring stands. After a clean stop that is the VMM's base too, and after
    /// a crash VMMs disagree on what to send.
    pub(crate) fn new(
        memory: Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
    ) -> Result<Self, RingError> {
        let fields = Fields::new(memory, layout, features.check_size(layout.size)?)?;
        let used = fields.used_index();
        Ok(Self {
            fields,
            event_index: features.event_index,
            next_walk: used,
            next_prefetch: used,
            known_available: used,
            next_used: used,
            published_used: used,
            suppressed_at: None,
        })
    }

    pub(crate) fn base(&self, window: &Window) -> u16 {
        self.next_walk.wrapping_sub(window.len() as u16)
    }

    pub(crate) fn used_position(&self) -> u16 {
        self.published_used
    }

    /// Makes unfinished heads the next in the ring. Returns false if it lacks fewer.
    ///
    /// The entries that this overwrites were all taken before, so the driver has no more use for
    /// them. A base alone then describes the ring again, as a migration needs.
    pub(crate) fn put_back(&self, heads: &[[u64; 2]]) -> bool {
        let lent = self.fields.available_index().wrapping_sub(self.next_used);
        if heads.len() > lent.min(self.fields.size()).into() {
            return false;
        }
        for (offset, &[head, _]) in (0..).zip(heads) {
            self.fields.set_available_head(self.next_used.wrapping_add(offset), head as u16);
        }
        true
    }

    /// Goes back to the first chain behind the completions.
    pub(crate) fn rewind(&mut self) {
        self.next_walk = self.next_used;
    }

    #[inline]
    pub(crate) fn fill(&mut self, window: &mut Window, limit: usize) -> Result<usize, RingError> {
        if self.unwalked() < limit {
            let (from, to) = (self.base(window), self.fields.available_index());
            let offered = usize::from(to.wrapping_sub(from));
            if offered > self.fields.size().into() || offered < window.len() {
                return Err(RingError::AvailableJumped { from, to });
            }
            self.known_available = to;
        }
        match self.unwalked().min(limit) {
            0 => Ok(0),
            count => self.walk_batch(window, count),
        }
    }

    #[inline]
    fn unwalked(&self) -> usize {
        self.known_available.wrapping_sub(self.next_walk).into()
    }

    fn walk_batch(&mut self, window: &mut Window, count: usize) -> Result<usize, RingError> {
        self.prefetch_chains(count);
        self.fields.prefetch_used(self.next_used.wrapping_add(window.len() as u16), count as u16);
        let mut added = self.walk_plain_chains(window, count);
        if added < count {
            added += match window.extend(count - added, |walker| self.walk(walker).map(Some)) {
                Err(_) if added > 0 => 0,
                outcome => outcome?,
            };
        }
        // The next batch's descriptors can cross from the driver's core while this one is served.
        self.prefetch_chains(self.unwalked().min(count));
        if self
            .suppressed_at
            .is_some_and(|at| self.next_walk.wrapping_sub(at) >= EVENT_REFRESH_INTERVAL)
        {
            self.write_suppression();
        }
        Ok(added)
    }

    /// For the next `count` chains, as far as that has not been done.
    #[inline(always)]
    fn prefetch_chains(&mut self, count: usize) {
        let done = usize::from(self.next_prefetch.wrapping_sub(self.next_walk));
        let done = if done <= self.unwalked() { done } else { 0 };
        for offset in done..count {
            self.fields.prefetch_chain(self.next_walk.wrapping_add(offset as u16));
        }
        self.next_prefetch = self.next_walk.wrapping_add(done.max(count) as u16);
    }

    /// A loop of its own, so that it keeps its state in registers.
    #[inline(never)]
    fn walk_plain_chains(&mut self, window: &mut Window, count: usize) -> usize {
        let (fields, mut next) = (&self.fields, self.next_walk);
        let Ok(added) = window.extend(count, |walker| {
            let id = fields.available_head(next);
            let chain = fields.descriptor(id).and_then(|only| walker.walk_plain(id, only));
            next = next.wrapping_add(1);
            Ok::<_, Infallible>(chain)
        });
        self.next_walk = self.next_walk.wrapping_add(added as u16);
        added
    }

    #[inline(always)]
    fn walk(&mut self, walker: &mut Walker) -> Result<Walked, RingError> {
        let (fields, size) = (&self.fields, self.fields.size());
        let read = |index| {
            fields
                .descriptor(index)
                .ok_or(RingError::IndexOutOfRange { index, table_len: size.into() })
        };
        let id = fields.available_head(self.next_walk);
        let mut chain = walker.walk(read(id)?, size, |descriptor| read(descriptor.link))?;
        chain.head.id = id;
        self.next_walk = self.next_walk.wrapping_add(1);
        Ok(chain)
    }

    #[inline]
    pub(crate) fn complete(&mut self, chains: impl Iterator<Item = (Head, u32)>) {
        self.next_used = chains.fold(self.next_used, |position, (head, written)| {
            self.fields.set_used_element(position, head.id, written);
            position.wrapping_add(1)
        });
    }

    /// Under IN_ORDER, the last chain's ID stands for a whole batch.
    #[inline]
    pub(crate) fn complete_batch(&mut self, last: Head, count: usize) {
        self.fields.set_used_element(self.next_used, last.id, 0);
        self.next_used = self.next_used.wrapping_add(count as u16);
    }

    #[inline]
    pub(crate) fn publish(&mut self) -> u32 {
        let entries = self.next_used.wrapping_sub(self.published_used);
        if entries > 0 {
            self.fields.set_used_index(self.next_used);
            self.published_used = self.next_used;
        }
        entries.into()
    }

    #[inline]
    pub(crate) fn wants_interrupt(&self, entries: u32) -> bool {
        self.asks_for(self.published_used.wrapping_sub(entries as u16), entries)
    }

    #[inline]
    pub(crate) fn awaits_next(&self) -> bool {
        self.asks_for(self.published_used, 1)
    }

    /// Whether the driver wants an interrupt for any of `entries` from `first` on.
    #[inline]
    fn asks_for(&self, first: u16, entries: u32) -> bool {
        if self.event_index {
            u32::from(self.fields.used_event().wrapping_sub(first)) < entries
        } else {
            u32::from(self.fields.available_flags()) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }

    pub(crate) fn suppress_kicks(&mut self) {
        if self.suppressed_at.is_none() {
            self.write_suppression();
        }
    }

    fn write_suppression(&mut self) {
        self.suppressed_at = Some(self.next_walk);
        if self.event_index {
            self.fields.set_available_event(self.next_walk.wrapping_add(EVENT_OUT_OF_REACH));
        } else {
            self.fields.set_used_flags(VRING_USED_F_NO_NOTIFY as u16);
        }
    }

    pub(crate) fn request_kick(&mut self) -> bool {
        self.suppressed_at = None;
        self.fields.set_used_flags(0);
        if self.event_index {
            self.fields.set_available_event(self.next_walk);
        }
        // Either the driver sees the request, or we see its chain.
        fence(Ordering::SeqCst);
        self.fields.available_index() == self.next_walk
    }
}
