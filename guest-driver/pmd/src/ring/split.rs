//! The driver's side of a split ring (virtio 1.2, section 2.7).

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_NEXT, VRING_USED_F_NO_NOTIFY,
};

use super::parts::{Areas, Descriptor, refresh};

/// The 16-bit words of the available ring. The used ring begins with the same two.
const FLAGS: usize = 0;
const INDEX: usize = 1;
const ENTRIES: usize = 2;

pub(super) struct Split {
    areas: Areas,
    size: u16,
    event_index: bool,
    next_available: u16,
    published: u16,
    next_used: u16,
    /// The used index at the last look. Its cache line is left alone until we catch up.
    known_used: u16,
}

impl Split {
    pub(super) fn new(areas: Areas, size: u16, event_index: bool, base: u16) -> Self {
        let ring = Self {
            areas,
            size,
            event_index,
            next_available: base,
            published: base,
            next_used: base,
            known_used: base,
        };
        for word in
            [ring.available(INDEX), ring.used(INDEX), ring.used_event(), ring.available_event()]
        {
            word.store(base.to_le(), Relaxed);
        }
        ring
    }

    #[inline]
    fn available(&self, word: usize) -> &AtomicU16 {
        &self.areas.available.words()[word]
    }

    #[inline]
    fn used(&self, word: usize) -> &AtomicU16 {
        &self.areas.used.words()[word]
    }

    fn used_event(&self) -> &AtomicU16 {
        self.available(ENTRIES + usize::from(self.size))
    }

    fn available_event(&self) -> &AtomicU16 {
        self.used(ENTRIES + 4 * usize::from(self.size))
    }

    #[inline]
    fn slot(&self, position: u16) -> usize {
        (position & (self.size - 1)).into()
    }

    pub(super) fn base(&self) -> u16 {
        self.next_used
    }

    /// The second half of a descriptor.
    #[inline]
    pub(super) fn table_word(&self, Descriptor { buffer, flags, next, .. }: Descriptor) -> u64 {
        let next = if flags & VRING_DESC_F_NEXT != 0 { next } else { 0 };
        u64::from(buffer.len) | u64::from(flags) << 32 | u64::from(next) << 48
    }

    #[inline(always)]
    pub(super) fn offer(&mut self, head: u16, descriptor: Descriptor) {
        let (table, at) = (self.areas.descriptors.words(), 2 * usize::from(descriptor.id));
        refresh(&table[at], descriptor.buffer.address);
        refresh(&table[at + 1], self.table_word(descriptor));
        if descriptor.id == head {
            let entry = self.available(ENTRIES + self.slot(self.next_available));
            if entry.load(Relaxed) != head.to_le() {
                entry.store(head.to_le(), Relaxed);
            }
            self.next_available = self.next_available.wrapping_add(1);
        }
    }

    #[inline]
    pub(super) fn publish(&mut self) -> bool {
        let new = self.next_available;
        let old = std::mem::replace(&mut self.published, new);
        if old == new {
            return false;
        }
        self.available(INDEX).store(new.to_le(), Release);
        // Either the device sees the index, or we see that it went to sleep.
        fence(SeqCst);
        if self.event_index {
            let event = u16::from_le(self.available_event().load(Relaxed));
            event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(u16::from_le(self.used(FLAGS).load(Relaxed))) & VRING_USED_F_NO_NOTIFY == 0
        }
    }

    /// The ID and the length of the next completion, as the device claims them.
    #[inline(always)]
    pub(super) fn peek_used(&mut self) -> Option<[u32; 2]> {
        if self.known_used == self.next_used {
            self.known_used = u16::from_le(self.used(INDEX).load(Acquire));
        }
        (self.known_used != self.next_used).then(|| {
            let element =
                &self.areas.used.words::<AtomicU32>()[1 + 2 * self.slot(self.next_used)..];
            [0, 1].map(|half| u32::from_le(element[half].load(Relaxed)))
        })
    }

    #[inline]
    pub(super) fn skip_used(&mut self, _descriptors: u16) {
        self.next_used = self.next_used.wrapping_add(1);
    }

    pub(super) fn request_interrupt(&self) {
        self.available(FLAGS).store(0, Release);
        self.used_event().store(self.next_used.to_le(), Release);
    }

    pub(super) fn suppress_interrupts(&self) {
        let (word, value) = match self.event_index {
            true => (self.used_event(), self.next_used.wrapping_sub(1)),
            false => (self.available(FLAGS), VRING_AVAIL_F_NO_INTERRUPT as u16),
        };
        word.store(value.to_le(), Release);
    }
}
