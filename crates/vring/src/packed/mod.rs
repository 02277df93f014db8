//! The device's side of a packed ring (virtio 1.2, section 2.8).

mod position;
mod recovery;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use position::{LAP_FLAGS, Position};
use recovery::{BATCH_UNDER_WAY, END_OF_BATCH};
use virtio_bindings::virtio_ring::{
    VRING_DESC_F_WRITE, VRING_PACKED_EVENT_FLAG_DESC, VRING_PACKED_EVENT_FLAG_DISABLE,
    VRING_PACKED_EVENT_FLAG_ENABLE,
};

use crate::descriptor::{DESCRIPTOR_LEN, Descriptor};
use crate::layout::resolve_part;
use crate::walk::Head;
use crate::{GuestMemory, RingError, RingFeatures, RingLayout, Window, prefetch};

const PER_LINE: u32 = prefetch::CACHE_LINE as u32 / DESCRIPTOR_LEN;

/// The second half of a descriptor.
#[inline]
fn upper_word(len: u32, id: u16, flags: u32) -> u64 {
    u64::from(len) | u64::from(id) << 32 | u64::from(flags) << 48
}

pub(crate) struct PackedRing {
    /// Keeps the pointers valid.
    _memory: Arc<GuestMemory>,
    size: u32,
    /// `size` entries: the address, and then the length, the ID and the flags.
    descriptors: *const [AtomicU64; 2],
    driver_event: *const AtomicU32,
    device_event: *const AtomicU32,
    event_index: bool,
    next_walk: Position,
    next_accept: Position,
    next_used: Position,
    /// The entries that we have neither walked nor yet to complete.
    with_driver: u32,
    published_used: Position,
    /// Slots and what goes into them. Stored one by one, each would wait for its cache line.
    unpublished: Vec<(u32, u64)>,
}

impl PackedRing {
    /// Nothing is in flight when a ring starts, so the used position in the upper half of `base` is
    /// the available one again. DPDK leaves it out.
    pub(crate) fn new(
        memory: Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
        base: u32,
    ) -> Result<Self, RingError> {
        let (size, start) =
            (features.check_size(layout.size)?.into(), Position::decode(base as u16));
        if start.slot >= size {
            return Err(RingError::BadBase(base));
        }
        let [descriptors, available, used] = layout.part_lens(true);
        Ok(Self {
            descriptors: resolve_part(&memory, layout.descriptors, descriptors, 16)?,
            driver_event: resolve_part(&memory, layout.available, available, 4)?,
            device_event: resolve_part(&memory, layout.used, used, 4)?,
            _memory: memory,
            size,
            event_index: features.event_index,
            next_walk: start,
            next_accept: start,
            next_used: start,
            with_driver: size,
            published_used: start,
            unpublished: Vec::new(),
        })
    }

    pub(crate) fn base(&self, window: &Window) -> u32 {
        let available = self.next_walk.minus(window.ring_entries() as u32, self.size);
        u32::from(available.encode()) | u32::from(self.next_used.encode()) << 16
    }

    #[inline]
    fn entry(&self, slot: u32) -> &[AtomicU64; 2] {
        // SAFETY: `new` resolved `size` aligned entries and checked the first position. No step is
        // longer than a lap, so every later one is in the ring too.
        unsafe { &*self.descriptors.add(slot as usize) }
    }

    /// The flags are read first, since the driver writes them last.
    #[inline]
    fn descriptor(&self, position: Position) -> Descriptor {
        let [address, rest] = self.entry(position.slot);
        let rest = rest.load(Acquire);
        Descriptor::packed([address.load(Relaxed), rest].map(u64::from_le))
    }

    /// The first descriptor of the chain at `position`, if the driver has made one available.
    #[inline]
    fn offered(&self, position: Position) -> Option<Descriptor> {
        let first = self.descriptor(position);
        (u32::from(first.flags) & LAP_FLAGS == position.lap).then_some(first)
    }

    #[inline]
    pub(crate) fn fill(&mut self, window: &mut Window, limit: usize) -> Result<usize, RingError> {
        if self.offered(self.next_walk).is_none() { Ok(0) } else { self.walk_batch(window, limit) }
    }

    fn walk_batch(&mut self, window: &mut Window, limit: usize) -> Result<usize, RingError> {
        // In locals, these stay in registers.
        let (mut next, mut with_driver, size) = (self.next_walk, self.with_driver, self.size);
        for ahead in (PER_LINE..size.min(limit as u32)).step_by(PER_LINE as usize) {
            prefetch::for_reading(self.entry(next.plus(ahead, size).slot).as_ptr().cast());
        }
        let added = window.extend(limit, |walker| {
            let Some(first) = self.offered(next) else { return Ok(None) };
            let mut last = next;
            let chain = walker.walk(first, with_driver as u16, |_| {
                last = last.plus(1, size);
                Ok(self.descriptor(last))
            })?;
            next = last.plus(1, size);
            with_driver -= u32::from(chain.head.ring_entries);
            Ok(Some(chain))
        });
        (self.next_walk, self.with_driver) = (next, with_driver);
        added
    }

    /// Under IN_ORDER, a head may stand for a batch, with the last chain's ID and all the entries.
    #[inline(always)]
    pub(crate) fn complete(&mut self, chains: impl Iterator<Item = (Head, u32)>) {
        let (mut next, mut with_driver) = (self.next_used, self.with_driver);
        let (size, descriptors) = (self.size, self.descriptors);
        self.unpublished.extend(chains.map(|(head, written)| {
            let flags = next.used_flags() | if written > 0 { VRING_DESC_F_WRITE } else { 0 };
            let word = upper_word(written, head.id, flags);
            let slot = next.slot;
            prefetch::for_writing(descriptors.wrapping_add(slot as usize).cast());
            // Even a head from another queue must not lead outside this ring.
            let entries = u32::from(head.ring_entries).min(size - with_driver);
            next = next.plus(entries, size);
            with_driver += entries;
            (slot, word)
        }));
        (self.next_used, self.with_driver) = (next, with_driver);
    }

    /// The first slot goes last, so that the driver sees all or none.
    #[inline]
    fn store_batch(&mut self, len: u32) {
        let id = |word: u64| (word >> 32) as u16;
        let store = |slot, word: u64| self.entry(slot)[1].store(word.to_le(), Release);
        let Some((&(first_slot, first), rest)) = self.unpublished.split_first() else { return };
        let end_mark = upper_word(0, 0, END_OF_BATCH);
        if len <= 1 {
            store(first_slot, first | end_mark);
        } else {
            let (last_slot, last) = rest.last().copied().unwrap_or((first_slot, first));
            let end = self.next_used.minus(1, self.size);
            // The driver skips the later slots of a chain, so the mark can go in one of those too.
            let end_word = if end.slot == last_slot {
                last
            } else {
                upper_word(0, id(last), end.used_flags())
            };
            store(
                first_slot,
                upper_word(len, id(first), self.published_used.lap | BATCH_UNDER_WAY),
            );
            rest.iter().for_each(|&(slot, word)| store(slot, word));
            store(end.slot, end_word | end_mark);
            store(first_slot, first);
        }
        self.unpublished.clear();
    }

    #[inline]
    pub(crate) fn publish(&mut self) -> u32 {
        if self.unpublished.is_empty() {
            return 0;
        }
        let entries = self.next_used.since(self.published_used, self.size);
        self.store_batch(entries);
        self.published_used = self.next_used;
        // A hostile driver can make that two whole laps.
        entries.max(1)
    }

    #[inline]
    pub(crate) fn wants_interrupt(&self, entries: u32) -> bool {
        self.asks_for(self.published_used.minus(entries, self.size), entries)
    }

    #[inline]
    pub(crate) fn awaits_next(&self) -> bool {
        self.asks_for(self.published_used, 1)
    }

    /// Whether the driver wants an interrupt for any of `entries` from `first` on.
    #[inline]
    fn asks_for(&self, first: Position, entries: u32) -> bool {
        // SAFETY: `new` resolved this aligned word.
        let event = u32::from_le(unsafe { &*self.driver_event }.load(Relaxed));
        match event >> 16 & 3 {
            VRING_PACKED_EVENT_FLAG_DISABLE => false,
            VRING_PACKED_EVENT_FLAG_DESC if self.event_index => {
                Position::decode(event as u16).since(first, self.size) < entries
            }
            _ => true,
        }
    }

    fn set_device_event(&self, flags: u32) {
        // SAFETY: `new` resolved this aligned word.
        unsafe { &*self.device_event }.store((flags << 16).to_le(), Relaxed);
    }

    pub(crate) fn suppress_kicks(&self) {
        self.set_device_event(VRING_PACKED_EVENT_FLAG_DISABLE);
    }

    pub(crate) fn request_kick(&self) -> bool {
        self.set_device_event(VRING_PACKED_EVENT_FLAG_ENABLE);
        // Either the driver sees the request, or we see its chain.
        fence(SeqCst);
        self.offered(self.next_walk).is_none()
    }
}
