//! Sealed blocks in the store. One that is in use is never overwritten.

use bytemuck::zeroed_vec;

use crate::cipher::{Cipher, Identity, Pointer, Role};
use crate::geometry::Geometry;
use crate::space::Space;
use crate::store::{BLOCK_LEN, Block, Store};
use crate::{Error, Result};

const STAGED_BLOCKS: usize = if cfg!(test) { 4 } else { 256 };
/// So much data waits for the next write to the store, so that a small commit takes fewer requests.
const HELD_BLOCKS: usize = if cfg!(test) { 2 } else { 64 };

pub struct Pool {
    pub store: Box<dyn Store>,
    pub cipher: Cipher,
    space: Space,
    staging: Vec<Block>,
    /// The addresses of the blocks in `staging`.
    staged: Vec<u64>,
    /// So many of those are data that has been acknowledged. They stay until the store has them.
    held: usize,
    /// What the running transaction has allocated.
    fresh: Vec<u64>,
}

impl Pool {
    pub fn new(store: Box<dyn Store>, identity: &Identity) -> Result<Self> {
        let needs = Geometry { blocks: identity.blocks.max(1) }.store_blocks();
        if store.blocks() < needs {
            let [has, needs] =
                [store.blocks(), needs].map(|it| it.saturating_mul(BLOCK_LEN as u64));
            return Err(Error::TooSmall { has, needs });
        }
        Ok(Self {
            store,
            cipher: Cipher::new(identity),
            space: Space::new(needs),
            staging: zeroed_vec(STAGED_BLOCKS),
            staged: Vec::new(),
            held: 0,
            fresh: Vec::new(),
        })
    }

    pub fn read(&mut self, blocks: &mut [(Role, Pointer, &mut Block)]) -> Result<()> {
        // swiotlb shows the host what a buffer held before, which would be plaintext.
        blocks.iter_mut().for_each(|(_, _, block)| block.0.fill(0));
        let mut reads = Vec::with_capacity(blocks.len());
        for (_, pointer, block) in blocks.iter_mut().filter(|(_, pointer, _)| !pointer.is_null()) {
            match self.staged[..self.held].iter().position(|&at| at == pointer.address()) {
                Some(place) => **block = self.staging[place],
                None => reads.push((pointer.address(), &mut **block)),
            }
        }
        if !reads.is_empty() {
            self.store.read(&mut reads)?;
        }
        blocks
            .iter_mut()
            .filter(|(_, pointer, _)| !pointer.is_null())
            .try_for_each(|(role, pointer, block)| self.cipher.open(*role, pointer, &mut block.0))
    }

    /// Holds a few blocks for the next transaction. More are sealed in place, and written at once.
    pub fn write_data(&mut self, blocks: &mut [(u64, &mut Block)]) -> Result<Vec<Pointer>> {
        if self.held + blocks.len() <= HELD_BLOCKS {
            let stage = |(index, block): &(u64, &mut Block)| self.stage(Role::Data(*index), block);
            let pointers = blocks.iter().map(stage).collect();
            self.held = self.staged.len();
            self.fresh.clear();
            return pointers;
        }
        self.transaction(|pool| {
            let seal = |(index, block): &mut (u64, &mut Block)| {
                let address = pool.allocate();
                pool.cipher.seal(Role::Data(*index), address, &mut block.0)
            };
            let pointers: Vec<_> = blocks.iter_mut().map(seal).collect();
            let writes =
                pointers.iter().zip(&*blocks).map(|(at, (_, block))| (at.address(), &**block));
            pool.write_staged(writes.collect())?;
            Ok(pointers)
        })
    }

    /// Either all that `work` stages is written, or its blocks are free again.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self).and_then(|value| self.write_staged(Vec::new()).map(|()| value));
        if outcome.is_err() {
            self.staged.truncate(self.held);
            self.fresh.iter().for_each(|&address| self.space.release(address));
        }
        self.fresh.clear();
        outcome
    }

    /// Seals a copy of the block, to be written by the end of the transaction.
    pub fn stage(&mut self, role: Role, block: &Block) -> Result<Pointer> {
        let address = self.allocate();
        self.stage_at(address, block)?;
        Ok(self.cipher.seal(role, address, &mut self.staging[self.staged.len() - 1].0))
    }

    /// Likewise, for a block outside the pool that is sealed already.
    pub fn stage_at(&mut self, address: u64, block: &Block) -> Result<()> {
        if self.staged.len() == self.staging.len() {
            self.write_staged(Vec::new())?;
        }
        self.staging[self.staged.len()] = *block;
        self.staged.push(address);
        Ok(())
    }

    fn write_staged(&mut self, more: Vec<(u64, &Block)>) -> Result<()> {
        let writes: Vec<_> = self.staged.iter().copied().zip(&self.staging).chain(more).collect();
        if !writes.is_empty() {
            self.store.write(&writes)?;
        }
        self.staged.clear();
        self.held = 0;
        Ok(())
    }

    fn allocate(&mut self) -> u64 {
        let address = self.space.allocate();
        self.fresh.push(address);
        address
    }

    /// Notes a block that was in use before the disk was opened.
    pub fn claim(&mut self, role: Role, pointer: &Pointer) -> Result<()> {
        match pointer.is_null() || self.space.claim(pointer.address()) {
            true => Ok(()),
            false => Err(role.tampered(pointer)),
        }
    }

    /// Notes a block that the next checkpoint does not need.
    pub fn retire(&mut self, pointer: &Pointer) {
        if !pointer.is_null() {
            self.space.retire(pointer.address());
        }
    }

    /// Only once no head can lead to them.
    pub fn free_retired(&mut self) {
        self.space.free_retired();
    }
}
