//! The only code that touches shared memory. It hands out atomics and copies, and never plain references.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, compiler_fence};

use vm_memory::MmapRegion;

use super::Buffer;

pub(crate) const CACHE_LINE: usize = 64;

/// # Safety
///
/// All bit patterns are valid, and may change at any time.
pub(crate) unsafe trait Word {}
// SAFETY: an atomic integer.
unsafe impl Word for AtomicU16 {}
// SAFETY: likewise.
unsafe impl Word for AtomicU32 {}
// SAFETY: likewise.
unsafe impl Word for AtomicU64 {}

/// Some bytes of a mapping. An offset beyond them is a panic, so none may come from the device unchecked.
pub(crate) struct Area {
    start: *mut u8,
    buffer: Buffer,
    _mapping: Arc<MmapRegion>,
}

// SAFETY: any thread may use the mapping, which the area keeps alive.
unsafe impl Send for Area {}

impl Area {
    /// The device knows the bytes at `offset` as `buffer`.
    pub(super) fn new(mapping: &Arc<MmapRegion>, offset: usize, buffer: Buffer) -> Self {
        assert!(mapping.size().checked_sub(offset).is_some_and(|room| room >= buffer.len as usize));
        Self { start: mapping.as_ptr().wrapping_add(offset), buffer, _mapping: Arc::clone(mapping) }
    }

    #[inline]
    pub(crate) fn buffer(&self) -> Buffer {
        self.buffer
    }

    #[inline]
    pub(crate) fn words<T: Word>(&self) -> &[T] {
        let start = self.start.cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: the words are aligned and within the mapping, and `Word` allows any contents.
        unsafe { std::slice::from_raw_parts(start, self.buffer.len as usize / size_of::<T>()) }
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, private: &mut [u8]) {
        // SAFETY: `at` has checked the range, which no reference can overlap. A race gives mixed bytes.
        unsafe {
            copy_nonoverlapping(
                self.at(offset, private.len()),
                private.as_mut_ptr(),
                private.len(),
            );
        }
        // Otherwise the compiler could serve later reads of the copy from the original.
        compiler_fence(Ordering::SeqCst);
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, private: &[u8]) {
        // Otherwise the compiler could build the bytes, as from plaintext, in their destination.
        compiler_fence(Ordering::SeqCst);
        // SAFETY: `at` has checked the range, which no reference can overlap.
        unsafe {
            copy_nonoverlapping(private.as_ptr(), self.at(offset, private.len()), private.len())
        }
    }

    /// `range` starts on a cache line.
    #[inline]
    pub(crate) fn prefetch(&self, range: Range<usize>) {
        #[cfg(target_arch = "x86_64")]
        for offset in range.step_by(CACHE_LINE) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every such CPU has SSE, and a prefetch cannot fault.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.start.wrapping_add(offset).cast()) }
        }
    }

    /// Likewise, but also takes the lines out of the device's cache.
    #[inline]
    pub(crate) fn prefetch_for_writing(&self, range: Range<usize>) {
        #[cfg(target_arch = "x86_64")]
        for offset in range.step_by(CACHE_LINE) {
            let line = self.start.wrapping_add(offset);
            // SAFETY: it cannot fault, and is a no-op where the CPU lacks it.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            }
        }
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!((self.buffer.len as usize).checked_sub(offset).is_some_and(|room| room >= len));
        self.start.wrapping_add(offset)
    }
}
