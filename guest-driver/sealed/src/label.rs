//! The store's first block. It serves only for clear messages, and nothing in it is trusted.

use std::ops::Range;

use crate::cipher::{Pointer, Role};
use crate::pool::Pool;
use crate::store::{Block, Store};
use crate::{Error, Result};

const MAGIC: &[u8; 16] = b"gangway sealed\n\0";
const VERSION: u32 = 1;
const VERSION_AT: Range<usize> = 16..20;
const IS_SCRATCH_AT: usize = 20;
const ID_AT: Range<usize> = 32..48;
const KEY_CHECK_AT: usize = 48;
/// Partition tables, file systems and volume managers all leave a mark in the first MiB.
const PROBED_BLOCKS: u64 = 256;

pub fn write(pool: &mut Pool, id: &[u8; 16], is_scratch: bool) -> Result<()> {
    let mut block = Block::ZERO;
    block.0[..MAGIC.len()].copy_from_slice(MAGIC);
    block.0[VERSION_AT].copy_from_slice(&VERSION.to_le_bytes());
    block.0[IS_SCRATCH_AT] = is_scratch.into();
    block.0[ID_AT].copy_from_slice(id);
    pool.cipher.seal(Role::Label, 0, &mut []).write(&mut block.0[KEY_CHECK_AT..]);
    Ok(pool.store.write(&[(0, &block)])?)
}

pub fn check(pool: &mut Pool, id: &[u8; 16]) -> Result<()> {
    let mut block = Block::ZERO;
    pool.store.read(&mut [(0, &mut block)])?;
    if !block.0.starts_with(MAGIC) {
        return Err(Error::NotSealed);
    }
    match u32::from_le(bytemuck::pod_read_unaligned(&block.0[VERSION_AT])) {
        VERSION if block.0[ID_AT] == *id => {
            let check = Pointer::read(&block.0[KEY_CHECK_AT..]);
            pool.cipher.open(Role::Label, &check, &mut []).map_err(|_| Error::WrongKey)
        }
        VERSION => Err(Error::OtherDisk),
        other => Err(Error::Version(other)),
    }
}

/// Whether a store seems to hold something other than the remains of a scratch disk.
pub fn holds_data(store: &mut dyn Store) -> Result<bool> {
    let mut blocks = vec![Block::ZERO; PROBED_BLOCKS.min(store.blocks()) as usize];
    store.read(&mut (0..).zip(&mut blocks).collect::<Vec<_>>())?;
    let is_scratch = |label: &Block| label.0.starts_with(MAGIC) && label.0[IS_SCRATCH_AT] == 1;
    Ok(!blocks.first().is_some_and(is_scratch) && blocks.iter().any(|it| *it != Block::ZERO))
}
