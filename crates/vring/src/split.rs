//! The fields of a split ring (virtio 1.2, section 2.7), behind pointers that are resolved once.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use crate::{GuestMemory, RingError, prefetch};

const MAX_SIZE: u32 = 32768;
pub(crate) const DESCRIPTOR_LEN: u32 = 16;

/// A ring's size, and its three parts as addresses in the VMM.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingLayout {
    pub size: u32,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

impl RingLayout {
    pub fn check_size(size: u32) -> Result<u16, RingError> {
        match size {
            ..=MAX_SIZE if size.is_power_of_two() => Ok(size as u16),
            _ => Err(RingError::BadSize(size)),
        }
    }
}

/// A private copy of a descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor {
    pub(crate) address: u64,
    pub(crate) len: u32,
    flags: u16,
    pub(crate) next: u16,
}

impl Descriptor {
    /// # Safety
    ///
    /// The 16 bytes at `entry` must be mapped. They need not be aligned.
    #[inline]
    pub(crate) unsafe fn read(entry: *const u8) -> Self {
        #[repr(C, packed)]
        struct Unaligned(u64);

        let words = entry.cast::<Unaligned>();
        // SAFETY: the caller vouches for both words, and their type asks for no alignment.
        let words = unsafe { [words.read_volatile().0, words.add(1).read_volatile().0] };
        let [address, rest] = words.map(u64::from_le);
        Self { address, len: rest as u32, flags: (rest >> 32) as u16, next: (rest >> 48) as u16 }
    }

    #[inline]
    pub(crate) fn has(&self, flag: u32) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

/// Positions are free-running counters; each accessor wraps them into the ring.
pub(crate) struct SplitRing {
    memory: Arc<GuestMemory>,
    size: u16,
    descriptors: *const u8,
    /// Flags, index, `size` heads, used event.
    available: *const AtomicU16,
    /// Flags, index, `size` elements of four words, available event.
    used: *const AtomicU16,
}

impl SplitRing {
    pub(crate) fn new(memory: Arc<GuestMemory>, layout: RingLayout) -> Result<Self, RingError> {
        let size = RingLayout::check_size(layout.size)?;
        let resolve = |address: u64, len: u32, alignment: usize| match memory
            .resolve_vmm(address, len.into())
        {
            Some(host) if host.addr() % alignment == 0 => Ok(host.cast_const()),
            Some(_) => Err(RingError::Misaligned(address)),
            None => Err(RingError::RingOutsideMemory(address)),
        };
        Ok(Self {
            descriptors: resolve(layout.descriptors, DESCRIPTOR_LEN * layout.size, 16)?,
            available: resolve(layout.available, 6 + 2 * layout.size, 2)?.cast(),
            used: resolve(layout.used, 6 + 8 * layout.size, 4)?.cast(),
            size,
            memory,
        })
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<GuestMemory> {
        &self.memory
    }

    #[inline]
    pub(crate) fn size(&self) -> u16 {
        self.size
    }

    #[inline]
    fn slot(&self, position: u16) -> usize {
        usize::from(position & (self.size - 1))
    }

    #[inline]
    pub(crate) fn descriptor(&self, index: u16) -> Option<Descriptor> {
        let offset = usize::from(index) * DESCRIPTOR_LEN as usize;
        // SAFETY: `new` resolved a table of `size` entries.
        (index < self.size).then(|| unsafe { Descriptor::read(self.descriptors.add(offset)) })
    }

    /// Starts to fetch the first descriptor of the chain at `position`.
    #[inline]
    pub(crate) fn prefetch_chain(&self, position: u16) {
        let index = self.slot(self.available_head(position));
        prefetch::for_reading(self.descriptors.wrapping_add(index * DESCRIPTOR_LEN as usize));
    }

    /// Starts to take over the used elements from `position` on.
    #[inline]
    pub(crate) fn prefetch_used(&self, position: u16, count: u16) {
        for offset in (0..count).step_by(prefetch::CACHE_LINE / 8) {
            let word = 2 + 4 * self.slot(position.wrapping_add(offset));
            prefetch::for_writing(self.used.wrapping_add(word).cast());
        }
    }

    #[inline]
    fn load_available(&self, word: usize) -> u16 {
        // SAFETY: `new` resolved `size + 3` aligned words, and no caller in this file asks for more.
        u16::from_le(unsafe { &*self.available.add(word) }.load(Acquire))
    }

    #[inline]
    pub(crate) fn available_flags(&self) -> u16 {
        self.load_available(0)
    }

    #[inline]
    pub(crate) fn available_index(&self) -> u16 {
        self.load_available(1)
    }

    #[inline]
    pub(crate) fn available_head(&self, position: u16) -> u16 {
        self.load_available(2 + self.slot(position))
    }

    #[inline]
    pub(crate) fn used_event(&self) -> u16 {
        self.load_available(2 + usize::from(self.size))
    }

    #[inline]
    fn used_word(&self, word: usize) -> &AtomicU16 {
        // SAFETY: `new` resolved `4 * size + 3` aligned words, and no caller in this file asks for
        // more.
        unsafe { &*self.used.add(word) }
    }

    pub(crate) fn set_used_flags(&self, flags: u16) {
        self.used_word(0).store(flags.to_le(), Relaxed);
    }

    pub(crate) fn used_index(&self) -> u16 {
        u16::from_le(self.used_word(1).load(Relaxed))
    }

    #[inline]
    pub(crate) fn set_used_index(&self, index: u16) {
        self.used_word(1).store(index.to_le(), Release);
    }

    #[inline]
    pub(crate) fn set_used_element(&self, position: u16, head: u16, len: u32) {
        // SAFETY: the slot is below `size`, and elements start four bytes into an aligned ring.
        let element =
            unsafe { &*self.used.add(2 + 4 * self.slot(position)).cast::<[AtomicU32; 2]>() };
        element[0].store(u32::from(head).to_le(), Relaxed);
        element[1].store(len.to_le(), Relaxed);
    }

    pub(crate) fn set_available_event(&self, position: u16) {
        self.used_word(2 + 4 * usize::from(self.size)).store(position.to_le(), Relaxed);
    }
}
