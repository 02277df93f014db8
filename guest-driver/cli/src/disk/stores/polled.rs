//! A disk behind the poll-mode driver, which copies ciphertext straight to and from shared memory.

use std::io;
use std::ops::Range;

use gangway_pmd::{Address, Disk, Request};
use gangway_sealed::{BLOCK_LEN, Block, Store};

use super::runs;

const LONGEST_RUN: usize = Disk::MAX_REQUEST_LEN / BLOCK_LEN;

pub struct Polled(Disk);

impl Polled {
    pub fn open(address: &Address) -> gangway_pmd::Result<Self> {
        Ok(Self(Disk::open(address, 1)?.remove(0)))
    }

    /// `start` gets each run with its tag, and `take` the tag and the data of each that has succeeded.
    fn transfer(
        &mut self,
        runs: &[Range<usize>],
        mut start: impl FnMut(&mut Disk, Range<usize>, u64) -> gangway_pmd::Result<bool>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> gangway_pmd::Result<()> {
        if self.0.in_flight() > 0 {
            return Err(gangway_pmd::Error::Invalid("the device has failed"));
        }
        let (mut runs, mut outcome) = (runs.iter().peekable(), Ok(()));
        loop {
            while let Some(&run) = runs.peek()
                && start(&mut self.0, run.clone(), run.start as u64)?
            {
                runs.next();
            }
            if self.0.in_flight() == 0 {
                return outcome;
            }
            match self.0.finish()? {
                Some(done) => {
                    outcome = outcome.and(done.outcome.map(|data| take(done.tag as usize, data)))
                }
                None => std::thread::yield_now(),
            }
        }
    }
}

impl Store for Polled {
    fn blocks(&self) -> u64 {
        self.0.size() / BLOCK_LEN as u64
    }

    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()> {
        let offsets: Vec<_> =
            blocks.iter().map(|(address, _)| address * BLOCK_LEN as u64).collect();
        let runs = runs(blocks, LONGEST_RUN);
        let start = |disk: &mut Disk, run: Range<usize>, tag| {
            disk.start(
                Request::Read { offset: offsets[run.start], len: run.len() * BLOCK_LEN },
                tag,
            )
        };
        let take = |first: usize, data: &[u8]| {
            let pairs = blocks[first..].iter_mut().zip(data.chunks(BLOCK_LEN));
            pairs.for_each(|((_, block), bytes)| block.0.copy_from_slice(bytes));
        };
        self.transfer(&runs, start, take).map_err(io::Error::other)
    }

    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()> {
        let mut data = Vec::with_capacity(Disk::MAX_REQUEST_LEN);
        let start = |disk: &mut Disk, run: Range<usize>, tag| {
            let offset = blocks[run.start].0 * BLOCK_LEN as u64;
            data.clear();
            blocks[run].iter().for_each(|(_, block)| data.extend_from_slice(&block.0));
            disk.start(Request::Write { offset, data: &data }, tag)
        };
        self.transfer(&runs(blocks, LONGEST_RUN), start, |_, _| ()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(io::Error::other)
    }
}
