//! An open disk.

use std::ops::Range;

use crate::anchor::Anchor;
use crate::cipher::{Pointer, Role};
use crate::geometry::{Geometry, MAX_BATCH};
use crate::head::Head;
use crate::log::Log;
use crate::map::Map;
use crate::overlay::{Change, Overlay};
use crate::pool::Pool;
use crate::store::Block;
use crate::{Error, Result};

/// A point in a disk's series of writes and discards.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// The blocks that one head leads to, and the changes since.
pub struct Contents {
    geometry: Geometry,
    map: Map,
    log: Log,
    overlay: Overlay,
}

impl Contents {
    /// Checks all of the map and the log, and tells the pool what is in use.
    pub fn recover(pool: &mut Pool, geometry: Geometry, head: &Head) -> Result<Self> {
        let (mut map, mut overlay) = (Map::new(geometry, head.root), Overlay::default());
        map.claim_all(pool)?;
        let (log, changes) = Log::read(pool, geometry, head.last_log_block)?;
        for change in changes {
            if let Change::Write(index, pointer) = &change {
                pool.claim(Role::Data(*index), pointer)?;
            }
            overlay.apply(pool, &change);
        }
        Ok(Self { geometry, map, log, overlay })
    }

    pub fn find(&mut self, pool: &mut Pool, index: u64) -> Result<Pointer> {
        self.overlay.find(index).map_or_else(|| self.map.find(pool, index), Ok)
    }
}

/// Blocks are given with their numbers, up to [`MAX_BATCH`] in a call.
///
/// A failed read or write harms nothing else. A failed commit stops the disk for good, since the store
/// may then have lost writes that were acknowledged.
pub struct Disk {
    pool: Pool,
    contents: Contents,
    anchor: Anchor,
    latest: Mark,
    proposed: Mark,
    durable: Mark,
    stopped: Option<String>,
}

impl Disk {
    pub(crate) fn new(pool: Pool, contents: Contents, anchor: Anchor) -> Self {
        let [latest, proposed, durable] = [Mark::default(); 3];
        Self { pool, contents, anchor, latest, proposed, durable, stopped: None }
    }

    pub fn blocks(&self) -> u64 {
        self.contents.geometry.blocks
    }

    /// The number of commits since the disk was formatted.
    pub fn sequence(&self) -> u64 {
        self.anchor.sequence()
    }

    /// After a failure, the buffers hold nothing of use.
    pub fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> Result<()> {
        self.admit(blocks)?;
        let Self { pool, contents, .. } = self;
        if blocks.len() > 1 {
            let indices = blocks.iter().map(|(index, _)| *index);
            contents
                .map
                .prepare(pool, indices.filter(|&it| contents.overlay.find(it).is_none()))?;
        }
        let mut reads = Vec::with_capacity(blocks.len());
        for (index, block) in blocks {
            reads.push((Role::Data(*index), contents.find(pool, *index)?, &mut **block));
        }
        pool.read(&mut reads)
    }

    /// The buffers may then hold ciphertext.
    pub fn write(&mut self, blocks: &mut [(u64, &mut Block)]) -> Result<()> {
        self.admit(blocks)?;
        self.make_room(blocks.len())?;
        let pointers = self.pool.write_data(blocks)?;
        for ((index, _), pointer) in blocks.iter().zip(pointers) {
            self.record(Change::Write(*index, pointer));
        }
        Ok(())
    }

    /// The blocks then read as zeroes.
    pub fn discard(&mut self, range: Range<u64>) -> Result<()> {
        self.check_running()?;
        if range.is_empty() || range.end > self.blocks() {
            return Err(Error::OutOfRange);
        }
        self.make_room(1)?;
        self.record(Change::Discard(range));
        Ok(())
    }

    pub fn mark(&self) -> Mark {
        self.latest
    }

    /// Makes all before the mark durable. A flush that had to wait comes again with the same mark, so
    /// that later writes cannot keep it waiting.
    pub fn flush(&mut self, mark: Mark) -> Result<()> {
        self.check_running()?;
        if mark <= self.durable || self.anchor.is_scratch() {
            return Ok(());
        }
        self.settle()?;
        let Self { pool, contents: Contents { geometry, map, log, .. }, anchor, .. } = self;
        if mark <= self.durable {
            Ok(())
        } else if !log.has_room(*geometry) {
            self.checkpoint()
        } else if anchor.is_local() && log.needs_one_block() {
            log.write(pool, |pool, last| anchor.stage(pool, map.root, last))?;
            let outcome = anchor.flush_staged(pool);
            self.stop_on_failure(outcome)?;
            (self.proposed, self.durable) = (self.latest, self.latest);
            Ok(())
        } else {
            log.write(pool, |_, _| Ok(()))?;
            self.commit()
        }
    }

    /// The last flush. After it, damage to the latest writes cannot pass for a power cut.
    pub fn close(&mut self) -> Result<()> {
        self.flush(self.latest)?;
        let Contents { map, log, .. } = &self.contents;
        self.anchor.confirm(&mut self.pool, map.root, log.last)
    }

    fn admit(&self, blocks: &[(u64, &mut Block)]) -> Result<()> {
        self.check_running()?;
        match blocks.len() <= MAX_BATCH && blocks.iter().all(|(index, _)| *index < self.blocks()) {
            true => Ok(()),
            false => Err(Error::OutOfRange),
        }
    }

    fn check_running(&self) -> Result<()> {
        self.stopped.clone().map_or(Ok(()), |cause| Err(Error::Stopped(cause)))
    }

    fn record(&mut self, change: Change) {
        self.contents.overlay.apply(&mut self.pool, &change);
        self.contents.log.unwritten.push(change);
        self.latest.0 += 1;
    }

    fn make_room(&mut self, changes: usize) -> Result<()> {
        let is_due = self.contents.overlay.changes + changes > self.contents.geometry.max_changes();
        // A change would retire blocks of the new map, which the waiting checkpoint would then free.
        if is_due || self.anchor.awaits_checkpoint() {
            self.settle()?;
        }
        if is_due { self.checkpoint() } else { Ok(()) }
    }

    fn checkpoint(&mut self) -> Result<()> {
        let Contents { map, log, overlay, .. } = &mut self.contents;
        map.absorb(&mut self.pool, overlay)?;
        (*log, *overlay) = (Log::EMPTY, Overlay::default());
        self.commit()
    }

    fn commit(&mut self) -> Result<()> {
        let Contents { map, log, .. } = &self.contents;
        let outcome = self.anchor.propose(&mut self.pool, map.root, log.last);
        self.stop_on_failure(outcome)?;
        self.proposed = self.latest;
        self.settle()
    }

    fn settle(&mut self) -> Result<()> {
        let outcome = self.anchor.settle(&mut self.pool);
        self.stop_on_failure(outcome)?;
        self.durable = self.proposed;
        Ok(())
    }

    fn stop_on_failure(&mut self, outcome: Result<()>) -> Result<()> {
        if let Err(error) = &outcome
            && !error.is_wait()
        {
            self.stopped = Some(error.to_string());
            return self.check_running();
        }
        outcome
    }
}
