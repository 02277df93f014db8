//! The head, which authenticates the whole disk, and its two slots in the store.

use crate::Result;
use crate::cipher::{Cipher, Pointer, Role};
use crate::pool::Pool;
use crate::store::Block;
use crate::witness::SealedHead;

const LEN: usize = size_of::<SealedHead>();
const SLOTS: [u64; 2] = [1, 2];

#[derive(Clone, Copy)]
pub struct Head {
    /// Counts the commits.
    pub sequence: u64,
    pub root: Pointer,
    pub last_log_block: Pointer,
}

impl Head {
    pub const BLANK: Self =
        Self { sequence: 0, root: Pointer::NULL, last_log_block: Pointer::NULL };

    pub fn seal(&self, cipher: &mut Cipher) -> SealedHead {
        let mut sealed = [0; LEN];
        let (pointer, body) = sealed.split_at_mut(Pointer::LEN);
        body[..8].copy_from_slice(&self.sequence.to_le_bytes());
        self.root.write(&mut body[8..]);
        self.last_log_block.write(&mut body[8 + Pointer::LEN..]);
        cipher.seal(Role::Head, 0, body).write(pointer);
        sealed
    }

    pub fn open(cipher: &mut Cipher, mut sealed: SealedHead) -> Result<Self> {
        let (pointer, body) = sealed.split_at_mut(Pointer::LEN);
        cipher.open(Role::Head, &Pointer::read(pointer), body)?;
        Ok(Self {
            sequence: u64::from_le(bytemuck::pod_read_unaligned(&body[..8])),
            root: Pointer::read(&body[8..]),
            last_log_block: Pointer::read(&body[8 + Pointer::LEN..]),
        })
    }
}

/// They are written in turn, with a flush between, so that a power cut tears at most one.
#[derive(Default)]
pub struct Slots {
    older: usize,
}

impl Slots {
    /// Also returns the newer head that is intact, or the one before it if that is not whole.
    pub fn read(
        pool: &mut Pool,
        is_whole: impl FnOnce(&mut Pool, &Head) -> Result<bool>,
    ) -> Result<(Self, Option<Head>)> {
        let mut blocks = [Block::ZERO; 2];
        pool.store.read(&mut SLOTS.into_iter().zip(&mut blocks).collect::<Vec<_>>())?;
        let heads = blocks.map(|it| Head::open(&mut pool.cipher, *it.0.first_chunk()?).ok());
        let [first, second] = heads.map(|head| head.map(|head| head.sequence));
        let mut older = usize::from(first > second);
        if let [Some(old), Some(new)] = [heads[older], heads[1 - older]]
            && old.sequence + 1 == new.sequence
            && !is_whole(pool, &new)?
        {
            older = 1 - older;
        }
        Ok((Self { older }, heads[1 - older]))
    }

    /// For the running transaction. Call `turn` once that has succeeded.
    pub fn stage(&self, pool: &mut Pool, head: &SealedHead) -> Result<()> {
        pool.stage_at(SLOTS[self.older], &block_of(head))
    }

    pub fn turn(&mut self) {
        self.older = 1 - self.older;
    }

    /// Apart from any held data, for which the store may have no room.
    pub fn write(&mut self, pool: &mut Pool, head: &SealedHead) -> Result<()> {
        pool.store.write(&[(SLOTS[self.older], &block_of(head))])?;
        self.turn();
        Ok(())
    }

    /// After this, no older head is left in the store.
    pub fn write_both(&mut self, pool: &mut Pool, head: &SealedHead) -> Result<()> {
        SLOTS.iter().try_for_each(|_| {
            self.write(pool, head)?;
            Ok(pool.store.flush()?)
        })
    }
}

fn block_of(head: &SealedHead) -> Block {
    let mut block = Block::ZERO;
    block.0[..LEN].copy_from_slice(head);
    block
}
