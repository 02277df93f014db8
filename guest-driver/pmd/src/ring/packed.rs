//! The driver's side of a packed ring (virtio 1.2, section 2.8).

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use virtio_bindings::virtio_ring::{
    VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_PACKED_DESC_F_AVAIL, VRING_PACKED_DESC_F_USED,
    VRING_PACKED_EVENT_FLAG_DESC, VRING_PACKED_EVENT_FLAG_DISABLE, VRING_PACKED_EVENT_FLAG_ENABLE,
};

use super::parts::{Areas, Descriptor};

const AVAILABLE: u32 = 1 << VRING_PACKED_DESC_F_AVAIL;
const USED: u32 = 1 << VRING_PACKED_DESC_F_USED;

#[derive(Clone, Copy)]
struct Position {
    slot: u16,
    /// The flags that mark a descriptor as used in this lap.
    lap: u32,
}

impl Position {
    /// `count` is at most `size`.
    #[inline]
    fn plus(self, count: u16, size: u16) -> Self {
        match (self.slot + count).checked_sub(size) {
            Some(slot) => Self { slot, lap: self.lap ^ (AVAILABLE | USED) },
            None => Self { slot: self.slot + count, ..self },
        }
    }
}

pub(super) struct Packed {
    areas: Areas,
    size: u16,
    event_index: bool,
    next_available: Position,
    next_used: Position,
    /// The second half of the first new descriptor, which hides the others from the device.
    unpublished: Option<(Position, u64)>,
}

impl Packed {
    pub(super) fn new(areas: Areas, size: u16, event_index: bool, passed: u16) -> Self {
        let start = (0..passed).fold(Position { slot: 0, lap: AVAILABLE | USED }, |past, _| {
            entry(&areas, past)[1].store(second_half(0, 0, past.lap).to_le(), Relaxed);
            past.plus(1, size)
        });
        Self {
            areas,
            size,
            event_index,
            next_available: start,
            next_used: start,
            unpublished: None,
        }
    }

    pub(super) fn base(&self) -> u16 {
        self.next_used.slot | u16::from(self.next_used.lap != 0) << 15
    }

    pub(super) fn table_word(&self, Descriptor { buffer, flags, .. }: Descriptor) -> u64 {
        second_half(buffer.len, 0, flags & !VRING_DESC_F_NEXT)
    }

    #[inline(always)]
    pub(super) fn offer(&mut self, head: u16, Descriptor { buffer, flags, .. }: Descriptor) {
        let position = self.next_available;
        // Only the last descriptor's ID counts.
        let id = if flags & VRING_DESC_F_NEXT == 0 { head } else { u16::MAX };
        let rest = second_half(buffer.len, id, flags | position.lap ^ USED);
        let entry = entry(&self.areas, position);
        entry[0].store(buffer.address.to_le(), Relaxed);
        match self.unpublished {
            Some(_) => entry[1].store(rest.to_le(), Release),
            None => self.unpublished = Some((position, rest)),
        }
        self.next_available = position.plus(1, self.size);
    }

    #[inline]
    pub(super) fn publish(&mut self) -> bool {
        let Some((position, rest)) = self.unpublished.take() else { return false };
        entry(&self.areas, position)[1].store(rest.to_le(), Release);
        // Either the device sees the chains, or we see that it went to sleep.
        fence(SeqCst);
        let wish = u32::from_le(self.areas.used.words::<AtomicU32>()[0].load(Relaxed));
        wish >> 16 != VRING_PACKED_EVENT_FLAG_DISABLE
    }

    /// The ID and the length of the next completion, as the device claims them.
    #[inline(always)]
    pub(super) fn peek_used(&mut self) -> Option<[u32; 2]> {
        let word = u64::from_le(entry(&self.areas, self.next_used)[1].load(Acquire));
        let flags = (word >> 48) as u32;
        let written = if flags & VRING_DESC_F_WRITE != 0 { word as u32 } else { 0 };
        (flags & (AVAILABLE | USED) == self.next_used.lap)
            .then_some([((word >> 32) as u16).into(), written])
    }

    #[inline]
    pub(super) fn skip_used(&mut self, descriptors: u16) {
        self.next_used = self.next_used.plus(descriptors, self.size);
    }

    pub(super) fn request_interrupt(&self) {
        self.set_event(match self.event_index {
            true => VRING_PACKED_EVENT_FLAG_DESC,
            false => VRING_PACKED_EVENT_FLAG_ENABLE,
        });
    }

    pub(super) fn suppress_interrupts(&self) {
        self.set_event(VRING_PACKED_EVENT_FLAG_DISABLE);
    }

    fn set_event(&self, flags: u32) {
        let event = flags << 16 | u32::from(self.base());
        self.areas.available.words::<AtomicU32>()[0].store(event.to_le(), Release);
    }
}

#[inline]
fn entry(areas: &Areas, position: Position) -> &[AtomicU64; 2] {
    &areas.descriptors.words().as_chunks().0[usize::from(position.slot)]
}

#[inline]
fn second_half(len: u32, id: u16, flags: u32) -> u64 {
    u64::from(len) | u64::from(id) << 32 | u64::from(flags) << 48
}
