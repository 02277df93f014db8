//! The fields of a split ring (virtio 1.2, section 2.7), behind pointers that are resolved once.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use crate::descriptor::{DESCRIPTOR_LEN, Descriptor, read_words};
use crate::layout::resolve_part;
use crate::{GuestMemory, RingError, RingLayout, prefetch};

/// Positions are free-running counters; each accessor wraps them into the ring.
pub(super) struct Fields {
    /// Keeps the pointers valid.
    _memory: Arc<GuestMemory>,
    size: u16,
    descriptors: *const u8,
    /// Flags, index, `size` heads, used event.
    available: *const AtomicU16,
    /// Flags, index, `size` elements of four words, available event.
    used: *const AtomicU16,
}

impl Fields {
    pub(super) fn new(
        memory: Arc<GuestMemory>,
        layout: RingLayout,
        size: u16,
    ) -> Result<Self, RingError> {
        let [descriptors, available, used] = layout.part_lens(false);
        Ok(Self {
            descriptors: resolve_part(&memory, layout.descriptors, descriptors, 16)?,
            available: resolve_part(&memory, layout.available, available, 2)?,
            used: resolve_part(&memory, layout.used, used, 4)?,
            size,
            _memory: memory,
        })
    }

    #[inline]
    pub(super) fn size(&self) -> u16 {
        self.size
    }

    #[inline]
    fn slot(&self, position: u16) -> usize {
        usize::from(position & (self.size - 1))
    }

    #[inline]
    pub(super) fn descriptor(&self, index: u16) -> Option<Descriptor> {
        let offset = usize::from(index) * DESCRIPTOR_LEN as usize;
        // SAFETY: `new` resolved a table of `size` entries.
        (index < self.size)
            .then(|| Descriptor::split(unsafe { read_words(self.descriptors.add(offset)) }))
    }

    /// Starts to fetch the first descriptor of the chain at `position`.
    #[inline]
    pub(super) fn prefetch_chain(&self, position: u16) {
        let index = self.slot(self.available_head(position));
        prefetch::for_reading(self.descriptors.wrapping_add(index * DESCRIPTOR_LEN as usize));
    }

    /// Starts to take over the used elements from `position` on.
    #[inline]
    pub(super) fn prefetch_used(&self, position: u16, count: u16) {
        for offset in (0..count).step_by(prefetch::CACHE_LINE / 8) {
            let word = 2 + 4 * self.slot(position.wrapping_add(offset));
            prefetch::for_writing(self.used.wrapping_add(word).cast());
        }
    }

    #[inline]
    fn available_word(&self, word: usize) -> &AtomicU16 {
        // SAFETY: `new` resolved `size + 3` aligned words, and no caller in this file asks for more.
        unsafe { &*self.available.add(word) }
    }

    #[inline]
    fn load_available(&self, word: usize) -> u16 {
        u16::from_le(self.available_word(word).load(Acquire))
    }

    #[inline]
    pub(super) fn available_flags(&self) -> u16 {
        self.load_available(0)
    }

    #[inline]
    pub(super) fn available_index(&self) -> u16 {
        self.load_available(1)
    }

    #[inline]
    pub(super) fn available_head(&self, position: u16) -> u16 {
        self.load_available(2 + self.slot(position))
    }

    pub(super) fn set_available_head(&self, position: u16, head: u16) {
        self.available_word(2 + self.slot(position)).store(head.to_le(), Release);
    }

    #[inline]
    pub(super) fn used_event(&self) -> u16 {
        self.load_available(2 + usize::from(self.size))
    }

    #[inline]
    fn used_word(&self, word: usize) -> &AtomicU16 {
        // SAFETY: `new` resolved `4 * size + 3` aligned words, and no caller in this file asks for
        // more.
        unsafe { &*self.used.add(word) }
    }

    pub(super) fn set_used_flags(&self, flags: u16) {
        self.used_word(0).store(flags.to_le(), Relaxed);
    }

    pub(super) fn used_index(&self) -> u16 {
        u16::from_le(self.used_word(1).load(Relaxed))
    }

    #[inline]
    pub(super) fn set_used_index(&self, index: u16) {
        self.used_word(1).store(index.to_le(), Release);
    }

    #[inline]
    pub(super) fn set_used_element(&self, position: u16, head: u16, len: u32) {
        // SAFETY: the slot is below `size`, and elements start four bytes into an aligned ring.
        let element =
            unsafe { &*self.used.add(2 + 4 * self.slot(position)).cast::<[AtomicU32; 2]>() };
        element[0].store(u32::from(head).to_le(), Relaxed);
        element[1].store(len.to_le(), Relaxed);
    }

    pub(super) fn set_available_event(&self, position: u16) {
        self.used_word(2 + 4 * usize::from(self.size)).store(position.to_le(), Relaxed);
    }
}
