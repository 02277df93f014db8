//! The overlay as it is stored: a chain of blocks, each of which points to the one before.

use crate::cipher::{Pointer, Role};
use crate::geometry::Geometry;
use crate::overlay::Change;
use crate::pool::Pool;
use crate::store::{BLOCK_LEN, Block};
use crate::{Error, Result};

/// The previous block and the count of entries take the place of one entry.
const ENTRY_LEN: usize = 8 + Pointer::LEN;
const ENTRIES: usize = BLOCK_LEN / ENTRY_LEN - 1;
const IS_DISCARD: u64 = 1 << 63;

pub struct Log {
    pub last: Pointer,
    blocks: usize,
    /// They are written only for a flush, so a checkpoint may spare that.
    pub unwritten: Vec<Change>,
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le(bytemuck::pod_read_unaligned(&bytes[..8]))
}

impl Log {
    pub const EMPTY: Self = Self { last: Pointer::NULL, blocks: 0, unwritten: Vec::new() };

    /// Also returns the changes, the oldest first.
    pub fn read(pool: &mut Pool, geometry: Geometry, last: Pointer) -> Result<(Self, Vec<Change>)> {
        let (mut log, mut changes) = (Self { last, ..Self::EMPTY }, Vec::new());
        let mut pointer = last;
        while !pointer.is_null() {
            pool.claim(Role::Log, &pointer)?;
            pool.retire(&pointer);
            let (previous, entries) = read_block(pool, geometry, pointer)?;
            changes.extend(entries.into_iter().rev());
            (pointer, log.blocks) = (previous, log.blocks + 1);
        }
        changes.reverse();
        Ok((log, changes))
    }

    pub fn has_room(&self, geometry: Geometry) -> bool {
        self.blocks + self.unwritten.len().div_ceil(ENTRIES) <= geometry.max_log_blocks()
    }

    /// Whether the last block, and all data that it names, have reached the store.
    pub fn ends_whole(pool: &mut Pool, geometry: Geometry, last: Pointer) -> Result<bool> {
        let mut check = || {
            for change in read_block(pool, geometry, last)?.1 {
                if let Change::Write(index, pointer) = change {
                    pool.read(&mut [(Role::Data(index), pointer, &mut { Block::ZERO })])?;
                }
            }
            Ok(true)
        };
        match check() {
            Err(Error::Tampered { .. }) => Ok(false),
            other => other,
        }
    }

    pub fn needs_one_block(&self) -> bool {
        self.unwritten.len() <= ENTRIES
    }

    /// `stage_more` is given the new last block, and adds to the same write.
    pub fn write(
        &mut self,
        pool: &mut Pool,
        stage_more: impl FnOnce(&mut Pool, Pointer) -> Result<()>,
    ) -> Result<()> {
        let written = pool.transaction(|pool| {
            let mut last = self.last;
            let stage = |changes| {
                last = pool.stage(Role::Log, &encode(&last, changes))?;
                Ok(last)
            };
            let written = self.unwritten.chunks(ENTRIES).map(stage).collect::<Result<Vec<_>>>()?;
            stage_more(pool, last).map(|()| written)
        })?;
        self.unwritten.clear();
        for pointer in written {
            pool.retire(&pointer);
            (self.last, self.blocks) = (pointer, self.blocks + 1);
        }
        Ok(())
    }
}

/// Returns the block before it, and its changes.
fn read_block(pool: &mut Pool, geometry: Geometry, at: Pointer) -> Result<(Pointer, Vec<Change>)> {
    let mut block = Block::ZERO;
    pool.read(&mut [(Role::Log, at, &mut block)])?;
    let entries = block.0.chunks_exact(ENTRY_LEN).skip(1);
    let changes = entries.take(number(&block.0[Pointer::LEN..]) as usize);
    let changes = changes.map(|entry| decode(entry, geometry)).collect::<Option<_>>();
    Ok((Pointer::read(&block.0), changes.ok_or_else(|| Role::Log.tampered(&at))?))
}

fn encode(previous: &Pointer, changes: &[Change]) -> Block {
    let mut block = Block::ZERO;
    previous.write(&mut block.0);
    block.0[Pointer::LEN..ENTRY_LEN].copy_from_slice(&(changes.len() as u64).to_le_bytes());
    for (change, entry) in changes.iter().zip(block.0.chunks_exact_mut(ENTRY_LEN).skip(1)) {
        let (first, rest) = entry.split_at_mut(8);
        match change {
            Change::Write(index, pointer) => {
                first.copy_from_slice(&index.to_le_bytes());
                pointer.write(rest);
            }
            Change::Discard(range) => {
                first.copy_from_slice(&(range.start | IS_DISCARD).to_le_bytes());
                rest[..8].copy_from_slice(&range.end.to_le_bytes());
            }
        }
    }
    block
}

fn decode(entry: &[u8], Geometry { blocks }: Geometry) -> Option<Change> {
    let (first, rest) = (number(entry), &entry[8..]);
    if first & IS_DISCARD == 0 {
        return (first < blocks).then(|| Change::Write(first, Pointer::read(rest)));
    }
    let range = first & !IS_DISCARD..number(rest);
    (!range.is_empty() && range.end <= blocks).then_some(Change::Discard(range))
}
