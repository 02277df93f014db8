//! Where the sealed blocks are kept.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use bytemuck::{Pod, Zeroable};

pub const BLOCK_LEN: usize = 4096;

/// It is aligned for direct I/O.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(4096))]
pub struct Block(pub [u8; BLOCK_LEN]);

impl Block {
    pub const ZERO: Self = Self([0; BLOCK_LEN]);
}

/// Addresses count blocks. A call returns when all of its I/O has ended, even if some has failed.
///
/// The blocks are the guest's private memory, and must not be shared with the host.
pub trait Store: Send {
    fn blocks(&self) -> u64;
    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()>;
    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()>;
    fn flush(&mut self) -> io::Result<()>;
}

/// A sparse store. Its clones share their blocks.
#[derive(Clone)]
pub struct MemoryStore {
    blocks: u64,
    written: Arc<Mutex<HashMap<u64, Box<[u8; BLOCK_LEN]>>>>,
}

impl MemoryStore {
    pub fn new(blocks: u64) -> Self {
        Self { blocks, written: Arc::default() }
    }

    /// By address.
    pub fn written(&self) -> MutexGuard<'_, HashMap<u64, Box<[u8; BLOCK_LEN]>>> {
        self.written.lock().expect("no user of the store has panicked")
    }
}

impl Store for MemoryStore {
    fn blocks(&self) -> u64 {
        self.blocks
    }

    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()> {
        let written = self.written();
        for (address, block) in blocks {
            block.0 = *written.get(address).map_or(&Block::ZERO.0, Box::as_ref);
        }
        Ok(())
    }

    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()> {
        let mut written = self.written();
        for (address, block) in blocks {
            let place = written.entry(*address).or_insert_with(|| Box::new([0; BLOCK_LEN]));
            place.copy_from_slice(&block.0);
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
