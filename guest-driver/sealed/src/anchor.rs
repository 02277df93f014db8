//! Commits: the steps by which a new head becomes the one that the next boot gets.

use crate::Result;
use crate::cipher::Pointer;
use crate::head::{Head, Slots};
use crate::pool::Pool;
use crate::witness::{SealedHead, Witness};

/// Where the true head is kept.
pub enum Mode {
    /// In memory only.
    Scratch,
    /// In the store.
    Local,
    Witnessed(Box<dyn Witness>),
}

/// A head that the witness may or may not have taken, so that both it and the last must stay whole.
struct Proposal {
    sealed: SealedHead,
    is_checkpoint: bool,
}

pub struct Anchor {
    mode: Mode,
    slots: Slots,
    sequence: u64,
    /// As the witness has it.
    current: SealedHead,
    proposal: Option<Proposal>,
}

impl Anchor {
    pub fn new(mode: Mode, slots: Slots, sequence: u64, current: SealedHead) -> Self {
        Self { mode, slots, sequence, current, proposal: None }
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    pub fn is_scratch(&self) -> bool {
        matches!(self.mode, Mode::Scratch)
    }

    pub fn is_local(&self) -> bool {
        matches!(self.mode, Mode::Local)
    }

    /// Starts a local commit that takes one flush. The head may then reach the store ahead of the last
    /// log block and its data, so opening checks those.
    pub fn stage(&self, pool: &mut Pool, root: Pointer, last_log_block: Pointer) -> Result<()> {
        let head = Head { sequence: self.sequence + 1, root, last_log_block };
        let sealed = head.seal(&mut pool.cipher);
        self.slots.stage(pool, &sealed)
    }

    /// Ends that commit, once it has been written.
    pub fn flush_staged(&mut self, pool: &mut Pool) -> Result<()> {
        pool.store.flush()?;
        self.slots.turn();
        self.sequence += 1;
        Ok(())
    }

    /// Puts the latest head of a local disk in the other slot too.
    pub fn confirm(
        &mut self,
        pool: &mut Pool,
        root: Pointer,
        last_log_block: Pointer,
    ) -> Result<()> {
        if self.is_local() {
            let sealed =
                Head { sequence: self.sequence, root, last_log_block }.seal(&mut pool.cipher);
            self.slots.write(pool, &sealed)?;
            pool.store.flush()?;
        }
        Ok(())
    }

    pub fn awaits_checkpoint(&self) -> bool {
        self.proposal.as_ref().is_some_and(|it| it.is_checkpoint)
    }

    /// The last proposal must have been settled. One with no log is a checkpoint.
    pub fn propose(
        &mut self,
        pool: &mut Pool,
        root: Pointer,
        last_log_block: Pointer,
    ) -> Result<()> {
        if self.is_scratch() {
            pool.free_retired();
            return Ok(());
        }
        pool.store.flush()?;
        let sealed =
            Head { sequence: self.sequence + 1, root, last_log_block }.seal(&mut pool.cipher);
        self.proposal = Some(Proposal { sealed, is_checkpoint: last_log_block.is_null() });
        Ok(())
    }

    pub fn settle(&mut self, pool: &mut Pool) -> Result<()> {
        let Some(Proposal { sealed, is_checkpoint }) = self.proposal else { return Ok(()) };
        if let Mode::Witnessed(witness) = &mut self.mode {
            witness.advance(&self.current, &sealed)?;
        }
        if is_checkpoint {
            self.slots.write_both(pool, &sealed)?;
            pool.free_retired();
        } else {
            self.slots.write(pool, &sealed)?;
            // Beside a witness the slots serve only for a restore, and can wait for the next flush.
            if self.is_local() {
                pool.store.flush()?;
            }
        }
        (self.current, self.proposal) = (sealed, None);
        self.sequence += 1;
        Ok(())
    }
}
