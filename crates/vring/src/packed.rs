//! The device's side of a packed ring (virtio 1.2, section 2.8).

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use virtio_bindings::virtio_ring::{
    VRING_DESC_F_WRITE, VRING_PACKED_DESC_F_AVAIL, VRING_PACKED_DESC_F_USED,
    VRING_PACKED_EVENT_FLAG_DESC, VRING_PACKED_EVENT_FLAG_DISABLE, VRING_PACKED_EVENT_FLAG_ENABLE,
};

use crate::descriptor::{DESCRIPTOR_LEN, Descriptor};
use crate::layout::resolve_part;
use crate::walk::{Head, Walked, Walker};
use crate::{GuestMemory, RingError, RingFeatures, RingLayout, Window, prefetch};

const AVAILABLE: u32 = 1 << VRING_PACKED_DESC_F_AVAIL;
const USED: u32 = 1 << VRING_PACKED_DESC_F_USED;
const WRAP_BIT: u16 = 1 << 15;

/// A slot of the ring, and the wrap counter of the lap in which it is reached.
#[derive(Clone, Copy)]
struct Position {
    slot: u16,
    wrap: bool,
}

impl Position {
    fn decode(bits: u16) -> Self {
        Self { slot: bits & !WRAP_BIT, wrap: bits & WRAP_BIT != 0 }
    }

    fn encode(self) -> u16 {
        self.slot | if self.wrap { WRAP_BIT } else { 0 }
    }

    /// `count` is at most `size`.
    #[inline]
    fn plus(self, count: u16, size: u16) -> Self {
        match (self.slot + count).checked_sub(size) {
            Some(slot) => Self { slot, wrap: !self.wrap },
            None => Self { slot: self.slot + count, ..self },
        }
    }

    /// How many entries lie between `earlier` and this, within two laps.
    fn since(self, earlier: Self, size: u16) -> u32 {
        let laps = if self.wrap == earlier.wrap { 2 } else { 1 };
        let size = u32::from(size);
        (laps * size + u32::from(self.slot) - u32::from(earlier.slot)) % (2 * size)
    }
}

pub(crate) struct PackedRing {
    /// Keeps the pointers valid.
    _memory: Arc<GuestMemory>,
    size: u16,
    /// `size` entries: the address, and then the length, the ID and the flags.
    descriptors: *const [AtomicU64; 2],
    driver_event: *const AtomicU32,
    device_event: *const AtomicU32,
    event_index: bool,
    next_walk: Position,
    next_used: Position,
    /// The entries that we have neither walked nor yet to complete.
    with_driver: u16,
    /// The first completion of a batch. It is written last, so that the driver sees all or none.
    unpublished: Option<(Position, u64)>,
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
        let (size, start) = (features.check_size(layout.size)?, Position::decode(base as u16));
        if start.slot >= size {
            return Err(RingError::BadBase(base));
        }
        let table_len = DESCRIPTOR_LEN * layout.size;
        Ok(Self {
            descriptors: resolve_part(&memory, layout.descriptors, table_len, 16)?,
            driver_event: resolve_part(&memory, layout.available, 4, 4)?,
            device_event: resolve_part(&memory, layout.used, 4, 4)?,
            _memory: memory,
            size,
            event_index: features.event_index,
            next_walk: start,
            next_used: start,
            with_driver: size,
            unpublished: None,
        })
    }

    pub(crate) fn base(&self, window: &Window) -> u32 {
        let lap_before = Position { wrap: !self.next_walk.wrap, ..self.next_walk };
        let available = lap_before.plus(self.size - window.ring_entries() as u16, self.size);
        u32::from(available.encode()) | u32::from(self.next_used.encode()) << 16
    }

    #[inline]
    fn entry(&self, position: Position) -> &[AtomicU64; 2] {
        // SAFETY: `new` resolved `size` aligned entries and checked the first position. No step is
        // longer than a lap, so every later one is in the ring too.
        unsafe { &*self.descriptors.add(position.slot.into()) }
    }

    /// The flags are read first, since the driver writes them last.
    #[inline]
    fn descriptor(&self, position: Position) -> Descriptor {
        let [address, rest] = self.entry(position);
        let rest = rest.load(Acquire);
        Descriptor::packed([address.load(Relaxed), rest].map(u64::from_le))
    }

    /// The first descriptor of the next chain, if the driver has made one available.
    #[inline]
    fn offered(&self) -> Option<Descriptor> {
        let (first, wrap) = (self.descriptor(self.next_walk), self.next_walk.wrap);
        (first.has(AVAILABLE) == wrap && first.has(USED) != wrap).then_some(first)
    }

    #[inline]
    pub(crate) fn fill(&mut self, window: &mut Window, limit: usize) -> Result<usize, RingError> {
        if self.offered().is_none() { Ok(0) } else { self.walk_batch(window, limit) }
    }

    fn walk_batch(&mut self, window: &mut Window, limit: usize) -> Result<usize, RingError> {
        let per_line = prefetch::CACHE_LINE / DESCRIPTOR_LEN as usize;
        for ahead in (per_line..limit.min(self.size.into())).step_by(per_line) {
            let entry = self.entry(self.next_walk.plus(ahead as u16, self.size));
            prefetch::for_reading(entry.as_ptr().cast());
        }
        window.extend(limit, |walker| self.walk(walker))
    }

    #[inline(always)]
    fn walk(&mut self, walker: &mut Walker) -> Result<Option<Walked>, RingError> {
        let Some(first) = self.offered() else { return Ok(None) };
        let mut last = self.next_walk;
        let chain = walker.walk(first, self.with_driver, |_| {
            last = last.plus(1, self.size);
            Ok(self.descriptor(last))
        })?;
        self.next_walk = last.plus(1, self.size);
        self.with_driver -= chain.head.ring_entries;
        Ok(Some(chain))
    }

    /// Under IN_ORDER, `head` may stand for a batch, with the last chain's ID and all the entries.
    #[inline]
    pub(crate) fn complete(&mut self, head: Head, written: u32) {
        let flags = if self.next_used.wrap { AVAILABLE | USED } else { 0 }
            | if written > 0 { VRING_DESC_F_WRITE } else { 0 };
        let word = (u64::from(written) | u64::from(head.id) << 32 | u64::from(flags) << 48).to_le();
        match self.unpublished {
            Some(_) => self.entry(self.next_used)[1].store(word, Relaxed),
            None => self.unpublished = Some((self.next_used, word)),
        }
        // Even a head from another queue must not lead outside this ring.
        let entries = head.ring_entries.min(self.size - self.with_driver);
        self.next_used = self.next_used.plus(entries, self.size);
        self.with_driver += entries;
    }

    #[inline]
    pub(crate) fn publish(&mut self) -> bool {
        let Some((first, word)) = self.unpublished.take() else { return false };
        self.entry(first)[1].store(word, Release);
        // Either the driver sees the completions, or we see that it went to sleep.
        fence(SeqCst);
        // SAFETY: `new` resolved this aligned word.
        let event = u32::from_le(unsafe { &*self.driver_event }.load(Relaxed));
        match event >> 16 & 3 {
            VRING_PACKED_EVENT_FLAG_DISABLE => false,
            VRING_PACKED_EVENT_FLAG_DESC if self.event_index => {
                Position::decode(event as u16).since(first, self.size)
                    < self.next_used.since(first, self.size)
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
        self.offered().is_none()
    }
}
