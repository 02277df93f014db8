//! What is done to a disk that is not open.

use crate::anchor::{Anchor, Mode};
use crate::cipher::{Identity, Role};
use crate::disk::{Contents, Disk};
use crate::geometry::{Geometry, MAX_BATCH};
use crate::head::{Head, Slots};
use crate::log::Log;
use crate::pool::Pool;
use crate::store::{Block, Store};
use crate::witness::{Refusal, SealedHead, Witness};
use crate::{Error, Result, label};

/// Overwrites what the store holds, unless the witness refuses. A scratch disk needs only [`open`].
pub fn format(
    store: Box<dyn Store>,
    identity: &Identity,
    witness: Option<&mut dyn Witness>,
) -> Result<()> {
    let mut pool = Pool::new(store, identity)?;
    let head = Head::BLANK.seal(&mut pool.cipher);
    witness.map_or(Ok(()), |witness| witness.create(&head))?;
    label::write(&mut pool, &identity.id, false)?;
    Slots::default().write_both(&mut pool, &head)
}

/// A store that is known to go with the key.
struct Found {
    pool: Pool,
    geometry: Geometry,
    slots: Slots,
    stored: Option<Head>,
}

impl Found {
    fn new(store: Box<dyn Store>, identity: &Identity, is_local: bool) -> Result<Self> {
        let (mut pool, geometry) =
            (Pool::new(store, identity)?, Geometry { blocks: identity.blocks });
        label::check(&mut pool, &identity.id)?;
        let (slots, stored) = Slots::read(&mut pool, |pool, head| {
            Ok(!is_local || Log::ends_whole(pool, geometry, head.last_log_block)?)
        })?;
        Ok(Self { pool, geometry, slots, stored })
    }

    /// Goes by the witness's head, if there is a witness.
    fn recover(&mut self, witnessed: Option<SealedHead>) -> Result<(Head, Contents)> {
        let head = match witnessed {
            Some(sealed) => Head::open(&mut self.pool.cipher, sealed)?,
            None => self.stored.ok_or(Error::NoHead)?,
        };
        match (Contents::recover(&mut self.pool, self.geometry, &head), self.stored) {
            (Err(Error::Tampered { .. }), Some(stored)) if stored.sequence < head.sequence => {
                Err(Error::RolledBack { store: stored.sequence, witness: head.sequence })
            }
            (contents, _) => Ok((head, contents?)),
        }
    }

    fn store_head(&mut self, head: &SealedHead) -> Result<()> {
        // The newer slot may not be durable yet.
        self.pool.store.flush()?;
        self.slots.write_both(&mut self.pool, head)
    }
}

/// With a witness, whoever had the disk open can commit nothing more. [`Mode::Scratch`] overwrites the store.
pub fn open(store: Box<dyn Store>, identity: &Identity, mut mode: Mode) -> Result<Disk> {
    if let Mode::Scratch = mode {
        let mut pool = Pool::new(store, identity)?;
        label::write(&mut pool, &identity.id, true)?;
        let contents =
            Contents::recover(&mut pool, Geometry { blocks: identity.blocks }, &Head::BLANK)?;
        let head = Head::BLANK.seal(&mut pool.cipher);
        return Ok(Disk::new(pool, contents, Anchor::new(mode, Slots::default(), 0, head)));
    }
    let mut found = Found::new(store, identity, matches!(mode, Mode::Local))?;
    let witnessed = match &mut mode {
        Mode::Witnessed(witness) => Some(witness.claim()?),
        _ => None,
    };
    let (head, contents) = found.recover(witnessed)?;
    let sealed = witnessed.unwrap_or_else(|| head.seal(&mut found.pool.cipher));
    found.store_head(&sealed)?;
    Ok(Disk::new(found.pool, contents, Anchor::new(mode, found.slots, head.sequence, sealed)))
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sequences {
    pub store: u64,
    /// None if there is no witness, or if it does not know the disk.
    pub witness: Option<u64>,
}

fn unless_unknown(answer: std::result::Result<SealedHead, Refusal>) -> Result<Option<SealedHead>> {
    if answer == Err(Refusal::Unknown) { Ok(None) } else { Ok(Some(answer?)) }
}

/// Changes nothing.
pub fn sequences(
    store: Box<dyn Store>,
    identity: &Identity,
    witness: Option<&mut dyn Witness>,
) -> Result<Sequences> {
    let Found { mut pool, stored, .. } = Found::new(store, identity, witness.is_none())?;
    let sealed = witness.map_or(Ok(None), |witness| unless_unknown(witness.read()))?;
    let witnessed = sealed.map(|sealed| Head::open(&mut pool.cipher, sealed)).transpose()?;
    let store = stored.ok_or(Error::NoHead)?.sequence;
    Ok(Sequences { store, witness: witnessed.map(|head| head.sequence) })
}

/// Checks every block that holds data, and returns their number. It changes nothing.
pub fn verify(
    store: Box<dyn Store>,
    identity: &Identity,
    witness: Option<&mut dyn Witness>,
) -> Result<u64> {
    let mut found = Found::new(store, identity, witness.is_none())?;
    let (_, mut contents) = found.recover(witness.map(|witness| witness.read()).transpose()?)?;
    let (mut buffers, mut count) = (vec![Block::ZERO; MAX_BATCH], 0);
    for first in (0..identity.blocks).step_by(MAX_BATCH) {
        let mut reads = Vec::new();
        for (index, buffer) in (first..identity.blocks).zip(&mut buffers) {
            let pointer = contents.find(&mut found.pool, index)?;
            reads.extend((!pointer.is_null()).then_some((Role::Data(index), pointer, buffer)));
        }
        found.pool.read(&mut reads)?;
        count += reads.len() as u64;
    }
    Ok(count)
}

/// Has the witness take the store's head, which must have the sequence number that the tenant `accepted`.
pub fn restore(
    store: Box<dyn Store>,
    identity: &Identity,
    witness: &mut dyn Witness,
    accepted: u64,
) -> Result<()> {
    let mut found = Found::new(store, identity, false)?;
    let (head, _) = found.recover(None)?;
    if head.sequence != accepted {
        return Err(Error::NotAccepted(head.sequence));
    }
    let (old, cipher) = (unless_unknown(witness.claim())?, &mut found.pool.cipher);
    let last = old.map_or(Ok(head), |sealed| Head::open(cipher, sealed))?.sequence;
    // So that a number never stands for two states of the disk.
    let new = Head { sequence: last.max(head.sequence) + 1, ..head }.seal(cipher);
    found.pool.store.flush()?;
    match old {
        Some(old) => witness.advance(&old, &new)?,
        None => witness.create(&new)?,
    }
    found.store_head(&new)
}
