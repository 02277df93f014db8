//! A file that the VMM has too, as words that are safe to use while it changes them.

use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use crate::MemoryError;
use crate::mapping::Mapping;

/// As a dirty log, this covers 128 TiB of guest addresses.
const MAX_LEN: u64 = 4 << 30;

pub(crate) struct SharedWords {
    mapping: Mapping,
    count: usize,
}

impl SharedWords {
    /// The last word may reach past `len`, but not past its page.
    pub(crate) fn map(file: File, offset: u64, len: u64) -> Result<Self, MemoryError> {
        let word_len = size_of::<u64>() as u64;
        if !(1..=MAX_LEN).contains(&len)
            || !offset.is_multiple_of(word_len)
            || offset.checked_add(len).is_none()
        {
            return Err(MemoryError::BadLog { offset, len });
        }
        Ok(Self {
            mapping: Mapping::new(file, offset, len)?,
            count: len.div_ceil(word_len) as usize,
        })
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the words are aligned and stay mapped, and atomics allow for other writers.
        unsafe { std::slice::from_raw_parts(self.mapping.start().cast(), self.count) }
    }
}
