//! Which blocks of the store are in use. None of this is stored: opening a disk works it out.

use crate::geometry::FIRST_POOL_BLOCK;

pub struct Space {
    used: Vec<u64>,
    /// Used blocks that the next checkpoint frees. Until then, a head may lead to them.
    retired: Vec<u64>,
    /// The word of `used` in which to look first. It only goes round, so that writes are sequential.
    cursor: usize,
}

fn bit(address: u64) -> (usize, u64) {
    ((address / 64) as usize, 1 << (address % 64))
}

impl Space {
    pub fn new(blocks: u64) -> Self {
        let words = blocks.div_ceil(64);
        let mut space =
            Self { used: vec![0; words as usize], retired: vec![0; words as usize], cursor: 0 };
        (0..FIRST_POOL_BLOCK)
            .chain(blocks..64 * words)
            .for_each(|address| _ = space.claim(address));
        space
    }

    /// Returns false if the block is in use, or does not exist.
    pub fn claim(&mut self, address: u64) -> bool {
        let (word, mask) = bit(address);
        self.used
            .get_mut(word)
            .filter(|word| **word & mask == 0)
            .map(|word| *word |= mask)
            .is_some()
    }

    pub fn allocate(&mut self) -> u64 {
        let mut words = (self.cursor..self.used.len()).chain(0..self.cursor);
        self.cursor = words
            .find(|&word| self.used[word] != !0)
            .expect("the geometry leaves room for a checkpoint");
        let address = 64 * self.cursor as u64 + u64::from(self.used[self.cursor].trailing_ones());
        self.claim(address);
        address
    }

    /// For a block that nothing points to.
    pub fn release(&mut self, address: u64) {
        let (word, mask) = bit(address);
        self.used[word] &= !mask;
    }

    pub fn retire(&mut self, address: u64) {
        let (word, mask) = bit(address);
        self.retired[word] |= mask;
    }

    pub fn free_retired(&mut self) {
        for (used, retired) in self.used.iter_mut().zip(&mut self.retired) {
            *used &= !std::mem::take(retired);
        }
    }
}
