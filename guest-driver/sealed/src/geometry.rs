//! The sizes that follow from a disk's size.

use crate::cipher::Pointer;
use crate::store::BLOCK_LEN;

/// The most blocks in one read or write.
pub const MAX_BATCH: usize = if cfg!(test) { 8 } else { 1024 };
/// The pointers in a map node.
pub const FANOUT: u64 = (BLOCK_LEN / Pointer::LEN) as u64;
/// The label and the two slots come first.
pub const FIRST_POOL_BLOCK: u64 = 3;
/// What a pointer can address.
const MAX_STORE_BLOCKS: u64 = 1 << 40;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub blocks: u64,
}

impl Geometry {
    /// The number of map nodes on each level, from the leaves to the root.
    pub fn levels(self) -> impl Iterator<Item = u64> {
        let above = |&count: &u64| (count > 1).then(|| count.div_ceil(FANOUT));
        std::iter::successors(Some(self.blocks.div_ceil(FANOUT).max(1)), above)
    }

    /// The most writes and discards from one checkpoint to the next.
    pub fn max_changes(self) -> usize {
        (self.blocks as usize / 8).clamp(MAX_BATCH, 1 << 16)
    }

    pub fn max_log_blocks(self) -> usize {
        self.max_changes() / 4
    }

    /// Enough for a checkpoint of a full disk, and a tenth more, so that free blocks come in runs.
    pub fn store_blocks(self) -> u64 {
        let maps = 2 * self.levels().sum::<u64>();
        let pending = (self.max_changes() + self.max_log_blocks()) as u64;
        (FIRST_POOL_BLOCK + maps + pending + self.blocks / 10).saturating_add(self.blocks)
    }
}

/// The blocks of the largest disk that fits a store, which may be 0.
pub fn largest_disk(store_blocks: u64) -> u64 {
    let room = store_blocks.min(MAX_STORE_BLOCKS);
    let with_bit = |fitting: u64, bit: u32| {
        let blocks = fitting | 1 << bit;
        if (Geometry { blocks }).store_blocks() <= room { blocks } else { fitting }
    };
    (0..MAX_STORE_BLOCKS.ilog2()).rev().fold(0, with_bit)
}
