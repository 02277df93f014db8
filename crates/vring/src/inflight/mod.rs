//! The log of requests in flight: a file that we make, and that the VMM keeps for our successor.
//!
//! docs/restarts.md gives the format.

mod journal;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

pub use journal::Journal;
pub(crate) use journal::RecordId;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::words::SharedWords;
use crate::{InflightError, MemoryError};

const MAGIC: u64 = u64::from_le_bytes(*b"gangwayI");
const VERSION: u64 = 1;

/// The words of the header.
const MAGIC_AT: usize = 0;
const VERSION_AT: usize = 1;
const SHAPE_AT: usize = 2;
const ID_AT: usize = 3;
const DEVICE_STATE_AT: usize = 4;
const STAMP_AT: [usize; 2] = [5, 6];
const HEADER_WORDS: usize = 8;

/// What a log has room for.
#[derive(Clone, Copy)]
pub struct LogShape {
    pub queues: u16,
    pub ring_size: u16,
}

impl LogShape {
    fn start_of(self, queue: usize) -> usize {
        HEADER_WORDS + queue * Journal::words_for(self.ring_size)
    }

    pub fn file_len(self) -> u64 {
        (size_of::<u64>() * self.start_of(self.queues.into())) as u64
    }

    fn encode(self) -> u64 {
        u64::from(self.queues) | u64::from(self.ring_size) << 16
    }
}

/// Names the device that a log belongs to. All zeroes names none.
pub type DeviceStamp = [u64; 2];

pub struct InflightLog {
    words: Arc<SharedWords>,
    shape: LogShape,
    id: u64,
}

impl InflightLog {
    /// A blank log, which takes up no memory until it is used.
    pub fn create_file(shape: LogShape) -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("gangway-inflight", flags)?);
        file.set_len(shape.file_len())?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// A VMM may blank its log again when the guest is reset.
    pub fn open(file: File, offset: u64, len: u64, shape: LogShape) -> Result<Self, InflightError> {
        let words = SharedWords::map(file, offset, len)?;
        let header = words.get(..HEADER_WORDS).ok_or(InflightError::Foreign)?;
        let [magic, version, layout] =
            [MAGIC_AT, VERSION_AT, SHAPE_AT].map(|at| header[at].load(Relaxed));
        match (magic, version) {
            (0, 0) | (0 | MAGIC, VERSION) if len >= shape.file_len() => {}
            (MAGIC, version) if version != VERSION => return Err(InflightError::Version(version)),
            _ => return Err(InflightError::Foreign),
        }
        if magic != MAGIC {
            let mut id = [0; 8];
            getrandom(&mut id, GetRandomFlags::empty())
                .map_err(|error| MemoryError::Map(error.into()))?;
            let fields = [
                (VERSION_AT, VERSION),
                (SHAPE_AT, shape.encode()),
                (ID_AT, u64::from_ne_bytes(id)),
                (MAGIC_AT, MAGIC),
            ];
            fields.into_iter().for_each(|(at, value)| header[at].store(value, Release));
        } else if layout != shape.encode() {
            return Err(InflightError::Foreign);
        }
        Ok(Self { id: header[ID_AT].load(Relaxed), words: Arc::new(words), shape })
    }

    /// A random number that stays with the log.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What a device wants its successor to know. Zero at first.
    pub fn device_state(&self) -> u64 {
        self.words[DEVICE_STATE_AT].load(Relaxed)
    }

    pub fn set_device_state(&self, state: u64) {
        self.words[DEVICE_STATE_AT].store(state, Release);
    }

    pub fn stamp(&self) -> DeviceStamp {
        STAMP_AT.map(|at| self.words[at].load(Relaxed))
    }

    pub fn set_stamp(&self, stamp: DeviceStamp) {
        STAMP_AT.into_iter().zip(stamp).for_each(|(at, word)| self.words[at].store(word, Release));
    }

    /// `None` if the log has no room for such a queue.
    pub fn journal(&self, queue: usize, ring_size: u32) -> Option<Journal> {
        let fits = queue < self.shape.queues.into() && ring_size <= self.shape.ring_size.into();
        fits.then(|| {
            Journal::new(Arc::clone(&self.words), self.shape.start_of(queue), self.shape.ring_size)
        })
    }
}
