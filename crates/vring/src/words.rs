//! A file that the VMM has too, as words that are safe to use while it changes them.

use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use crate::MemoryError;
use crate::mapping::Mapping;

/// As a dirty log, this covers 128 TiB of guest addresses.
const MAX_LEN: u64 = 4 << 30;

pub(crate) struct SharedWords(Backing);

enum Backing {
    File {
        mapping: Mapping,
        count: usize,
    },
    /// Stands in for a file that the VMM does not provide.
    Private(Box<[AtomicU64]>),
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
        let mapping = Mapping::new(file, offset, len)?;
        Ok(Self(Backing::File { mapping, count: len.div_ceil(word_len) as usize }))
    }

    pub(crate) fn private(count: usize) -> Self {
        Self(Backing::Private((0..count).map(|_| AtomicU64::new(0)).collect()))
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        match &self.0 {
            // SAFETY: the words are aligned and stay mapped, and atomics allow for other writers.
            Backing::File { mapping, count } => unsafe {
                std::slice::from_raw_parts(mapping.start().cast(), *count)
            },
            Backing::Private(words) => words,
        }
    }
}
