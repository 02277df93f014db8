//! A sealed disk's engine alone, on a store in memory.

use std::cell::RefCell;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use gangway_sealed::{self as sealed, BLOCK_LEN, Block, Disk, Identity, Mode, Store};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::Bench;
use crate::report::Table;
use crate::rounds::Contender;

pub const DISK_BLOCKS: u64 = (8 << 30) / BLOCK_LEN as u64;
pub const STORE_BLOCKS: u64 = DISK_BLOCKS * 7 / 6;
/// Four checkpoints' worth.
const BLOCKS_A_ROUND: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// Sixteen blocks at a time, and a flush.
    RandomWrites,
    /// 128 KiB at a time.
    SequentialWrites,
    /// Thirty-two blocks at a time.
    RandomReads,
}

impl Work {
    fn run(self, mut batch: impl FnMut(&mut [(u64, &mut Block)])) -> f64 {
        let mut buffers = vec![Block::ZERO; if self == Self::RandomWrites { 16 } else { 32 }];
        let (start, mut next) = (Instant::now(), fastrand::u64(..DISK_BLOCKS));
        for _ in 0..BLOCKS_A_ROUND / buffers.len() {
            let place = |buffer| {
                next = if self == Self::SequentialWrites {
                    (next + 1) % DISK_BLOCKS
                } else {
                    fastrand::u64(..DISK_BLOCKS)
                };
                (next, buffer)
            };
            batch(&mut buffers.iter_mut().map(place).collect::<Vec<_>>());
        }
        (BLOCKS_A_ROUND * BLOCK_LEN) as f64 / start.elapsed().as_secs_f64() / 1e6
    }

    fn on(self, disk: &mut Disk) -> f64 {
        self.run(|blocks| {
            let outcome = match self {
                Self::RandomWrites => disk.write(blocks).and_then(|()| disk.flush(disk.mark())),
                Self::SequentialWrites => disk.write(blocks),
                Self::RandomReads => disk.read(blocks),
            };
            outcome.expect("the store is honest");
        })
    }
}

/// Counts the blocks that are written. Its clones share all.
#[derive(Clone)]
struct Flat(Arc<(Mutex<Vec<Block>>, AtomicU64)>);

impl Flat {
    fn lock(&self) -> MutexGuard<'_, Vec<Block>> {
        self.0.0.lock().expect("nothing has panicked")
    }
}

impl Store for Flat {
    fn blocks(&self) -> u64 {
        self.lock().len() as u64
    }

    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()> {
        let stored = self.lock();
        blocks.iter_mut().for_each(|(at, block)| **block = stored[*at as usize]);
        Ok(())
    }

    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()> {
        let mut stored = self.lock();
        blocks.iter().for_each(|(at, block)| stored[*at as usize] = **block);
        self.0.1.fetch_add(blocks.len() as u64, Relaxed);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Formats a disk and fills it, and then ages it by as many random writes.
pub fn aged_disk(store: impl Store + Clone + 'static, identity: &Identity) -> Disk {
    sealed::format(Box::new(store.clone()), identity, None).expect("it fits");
    let mut disk = sealed::open(Box::new(store), identity, Mode::Local).expect("it is whole");
    (0..DISK_BLOCKS).for_each(|at| disk.write(&mut [(at, &mut { Block::ZERO })]).expect("it fits"));
    (0..DISK_BLOCKS as usize / BLOCKS_A_ROUND).for_each(|_| _ = Work::RandomWrites.on(&mut disk));
    disk
}

/// The store takes 10 GiB of memory.
pub fn engine(bench: &Bench) -> Vec<Table> {
    let store = Flat(Arc::new((vec![Block::ZERO; STORE_BLOCKS as usize].into(), 0.into())));
    let disk = RefCell::new(aged_disk(store.clone(), &Identity::random(DISK_BLOCKS)));
    let works = [Work::RandomWrites, Work::SequentialWrites, Work::RandomReads];
    let ours = || {
        let [random, sequential, reads] = works.map(|work| {
            let (before, rate) = (store.0.1.load(Relaxed), work.on(&mut disk.borrow_mut()));
            (rate, (store.0.1.load(Relaxed) - before) as f64 / BLOCKS_A_ROUND as f64)
        });
        [random.0, sequential.0, reads.0, random.1, sequential.1]
    };
    // It copies each block to or from 1 GiB of memory, in place, and keeps no tags.
    let (key, plain) = (
        UnboundKey::new(&AES_256_GCM, &[0; 32]).expect("it has 32 bytes"),
        vec![Block([1; BLOCK_LEN]); DISK_BLOCKS as usize / 8],
    );
    let (key, plain) = (LessSafeKey::new(key), RefCell::new(plain));
    let bare = || {
        let mut plain = plain.borrow_mut();
        let len = plain.len();
        let seal = |block: &mut Block| {
            let nonce = Nonce::assume_unique_for_key([0; 12]);
            _ = std::hint::black_box(key.seal_in_place_separate_tag(
                nonce,
                Aad::empty(),
                &mut block.0,
            ));
        };
        let [random, sequential, reads] = works.map(|work| {
            work.run(|blocks| {
                if work == Work::RandomReads {
                    blocks.iter_mut().for_each(|(at, block)| **block = plain[*at as usize % len]);
                }
                blocks.iter_mut().for_each(|(_, block)| seal(block));
                if work != Work::RandomReads {
                    blocks.iter().for_each(|(at, block)| plain[*at as usize % len] = **block);
                }
            })
        });
        [random, sequential, reads, 1.0, 1.0]
    };
    let units = [
        "MB/s, random writes",
        "MB/s, sequential writes",
        "MB/s, random reads",
        "bytes written for each, random",
        "bytes written for each, sequential",
    ];
    bench.compare(
        &units,
        &[Contender::new("the engine", ours), Contender::new("AES-GCM and a copy", bare)],
    )
}
