//! A store with a volatile cache, and a witness, both of which fail when told to.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

use crate::geometry::{FIRST_POOL_BLOCK, Geometry};
use crate::*;

pub type Blocks = BTreeMap<u64, Vec<u8>>;

#[derive(Default)]
pub struct State {
    pub blocks: Blocks,
    /// What a power cut leaves at least.
    durable: Blocks,
    unflushed: Vec<(u64, Vec<u8>)>,
    pub ignores_flushes: bool,
    /// The calls to store and witness until the power fails.
    pub steps_left: usize,
    /// The pool blocks that can be written until the store is full.
    pub room: usize,
    /// The owner and the head.
    pub record: Option<(u64, SealedHead)>,
    pub loses_requests: bool,
    pub loses_answers: bool,
}

impl State {
    fn step(&mut self) -> io::Result<()> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(io::Error::other("no power"))?;
        Ok(())
    }
}

#[derive(Clone)]
pub struct Host {
    pub identity: Identity,
    is_witnessed: bool,
    state: Arc<Mutex<State>>,
    owner: u64,
}

impl Host {
    pub fn new(blocks: u64, is_witnessed: bool) -> Self {
        let state = State { steps_left: usize::MAX, room: usize::MAX, ..State::default() };
        Self {
            identity: Identity::random(blocks),
            is_witnessed,
            state: Arc::new(state.into()),
            owner: 0,
        }
    }

    pub fn formatted(blocks: u64, is_witnessed: bool) -> Self {
        let host = Self::new(blocks, is_witnessed);
        format(host.store(), &host.identity, Some(&mut host.clone())).unwrap();
        host
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn store(&self) -> Box<dyn Store> {
        Box::new(self.clone())
    }

    pub fn open(&self) -> Result<Disk> {
        self.open_on(self)
    }

    /// With this host's witness, and another's store.
    pub fn open_on(&self, other: &Self) -> Result<Disk> {
        let mode =
            if self.is_witnessed { Mode::Witnessed(Box::new(self.clone())) } else { Mode::Local };
        open(other.store(), &self.identity, mode)
    }

    pub fn snapshot(&self) -> Blocks {
        self.state().blocks.clone()
    }

    /// Drops, reorders and tears the writes since the last flush.
    pub fn cut_power(&self, rng: &mut Rng) {
        let state = &mut *self.state();
        rng.shuffle(&mut state.unflushed);
        for (address, bytes) in state.unflushed.drain(..) {
            let len =
                [0, rng.usize(..BLOCK_LEN), rng.usize(..128), BLOCK_LEN, BLOCK_LEN][rng.usize(..5)];
            state.durable.entry(address).or_insert(vec![0; BLOCK_LEN])[..len]
                .copy_from_slice(&bytes[..len]);
        }
        (state.blocks, state.steps_left) = (state.durable.clone(), usize::MAX);
    }

    /// The power may fail before the request, or before the answer.
    fn ask<T>(
        &self,
        request: impl FnOnce(&mut Option<(u64, SealedHead)>) -> Answer<T>,
    ) -> Answer<T> {
        let (mut state, lost) = (self.state(), Refusal::Unreachable("lost".into()));
        if state.loses_requests || state.step().is_err() {
            return Err(lost);
        }
        let answer = request(&mut state.record);
        if state.loses_answers || state.step().is_err() { Err(lost) } else { answer }
    }
}

impl Store for Host {
    fn blocks(&self) -> u64 {
        Geometry { blocks: self.identity.blocks }.store_blocks()
    }

    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()> {
        let state = self.state();
        for (address, block) in blocks {
            assert!(**block == Block::ZERO, "swiotlb would show the host this buffer");
            state.blocks.get(address).inspect(|bytes| block.0.copy_from_slice(bytes));
        }
        Ok(())
    }

    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()> {
        let mut state = self.state();
        for &(address, block) in blocks {
            assert!(address < self.blocks());
            if address >= FIRST_POOL_BLOCK {
                assert!(block.0[2048..2064] != block.0[2064..2080], "that is plaintext");
                state.room = state.room.checked_sub(1).ok_or(io::ErrorKind::StorageFull)?;
            }
            state.blocks.insert(address, block.0.into());
            state.unflushed.push((address, block.0.into()));
        }
        state.step()
    }

    fn flush(&mut self) -> io::Result<()> {
        let state = &mut *self.state();
        state.step()?;
        if !state.ignores_flushes {
            state.durable.extend(state.unflushed.drain(..));
        }
        Ok(())
    }
}

type Answer<T> = std::result::Result<T, Refusal>;

impl Witness for Host {
    fn create(&mut self, head: &SealedHead) -> Answer<()> {
        self.ask(|record| record.replace((0, *head)).map_or(Ok(()), |_| panic!("it exists")))
    }

    fn read(&mut self) -> Answer<SealedHead> {
        self.ask(|record| Ok(record.ok_or(Refusal::Unknown)?.1))
    }

    fn claim(&mut self) -> Answer<SealedHead> {
        self.owner = fastrand::u64(1..);
        self.ask(|record| {
            let (owner, head) = record.as_mut().ok_or(Refusal::Unknown)?;
            *owner = self.owner;
            Ok(*head)
        })
    }

    fn advance(&mut self, old: &SealedHead, new: &SealedHead) -> Answer<()> {
        self.ask(|record| match record {
            Some((owner, head)) if *owner == self.owner && [old, new].contains(&&*head) => {
                *head = *new;
                Ok(())
            }
            _ => Err(Refusal::Replaced),
        })
    }
}
