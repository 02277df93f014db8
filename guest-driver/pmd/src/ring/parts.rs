//! What both formats of ring are made of.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::memory::{Area, Buffer};

pub(super) struct Areas {
    pub(super) descriptors: Area,
    pub(super) available: Area,
    pub(super) used: Area,
}

/// One of a chain's, with the IDs that it and its successor have.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    pub(super) buffer: Buffer,
    pub(super) flags: u32,
    pub(super) id: u16,
    pub(super) next: u16,
}

/// A word that keeps its value stays in the device's cache too.
#[inline(always)]
pub(super) fn refresh(word: &AtomicU64, value: u64) {
    if word.load(Ordering::Relaxed) != value.to_le() {
        word.store(value.to_le(), Ordering::Relaxed);
    }
}
