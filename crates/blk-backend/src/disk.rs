//! What the queues of a device and its operator share.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use gangway_poll::Throttle;
use gangway_session::DeviceStatus;

use crate::write_cache::WriteCache;
use crate::{BlkCounters, SECTOR_LEN, SERIAL_LEN, Store};

#[derive(Clone)]
pub struct BlkOptions {
    /// Cut to [`SERIAL_LEN`] bytes.
    pub serial: String,
    pub read_only: bool,
    /// The guest may free the store's space.
    pub discard: bool,
    /// The sector size that the guest is told of.
    pub block_len: u32,
    pub queues: u16,
    /// The buffers in a request, as advice to the driver. Larger requests are served too.
    pub seg_max: u32,
    /// The bytes in a buffer, likewise.
    pub size_max: Option<u32>,
    /// Requests and bytes a second.
    pub iops: Option<NonZeroU64>,
    pub bandwidth: Option<NonZeroU64>,
}

#[derive(Debug, thiserror::Error)]
pub enum ResizeError {
    #[error("it has {0} bytes, and shrinking it would lose data")]
    WouldShrink(u64),
    #[error("the size must be a multiple of its block size, {0}")]
    Ragged(u32),
    #[error("it is read-only or a block device: grow its store, and then give no size")]
    Fixed,
    #[error("its guest runs elsewhere")]
    Away,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Disk {
    pub status: Arc<DeviceStatus>,
    pub counters: Arc<BlkCounters>,
    pub(crate) store: Store,
    pub(crate) options: BlkOptions,
    pub(crate) serial: [u8; SERIAL_LEN],
    pub throttle: Throttle,
    /// How many slots the queues have.
    pub(crate) slots: Arc<AtomicUsize>,
    pub(crate) write_cache: WriteCache,
    sectors: AtomicU64,
    resizing: Mutex<()>,
}

impl Disk {
    pub fn new(name: String, store: Store, options: BlkOptions) -> Self {
        let serial = options.serial.as_bytes();
        let len = match &store {
            Store::Null { len } => *len,
            Store::Image(image) => image.len(),
        };
        Self {
            status: Arc::new(DeviceStatus::new(name)),
            counters: Arc::default(),
            store,
            serial: std::array::from_fn(|at| serial.get(at).copied().unwrap_or(0)),
            throttle: Throttle::new(options.iops, options.bandwidth),
            slots: Arc::default(),
            write_cache: WriteCache::default(),
            sectors: sectors_in(len, options.block_len).into(),
            resizing: Mutex::default(),
            options,
        }
    }

    #[inline]
    pub(crate) fn sectors(&self) -> u64 {
        self.sectors.load(Acquire)
    }

    /// A complaint, if the image did not look raw when it was opened.
    pub fn foreign_header(&self) -> Option<String> {
        let Store::Image(image) = &self.store else { return None };
        image.foreign_header()
    }

    /// Makes every completed write durable. It blocks.
    pub fn sync(&self) -> io::Result<()> {
        match &self.store {
            Store::Image(image) if !image.read_only => image.sync(&self.counters.syncs),
            _ => Ok(()),
        }
    }

    /// Grows the store to `len` or, with none, takes over the size that the store has by now.
    /// Returns the disk's size, and whether a VMM was told. It blocks.
    pub fn resize(&self, len: Option<u64>) -> Result<(u64, bool), ResizeError> {
        let _one_at_a_time = self.resizing.lock();
        let block_len = self.options.block_len;
        let present = match &self.store {
            Store::Null { .. } => self.sectors() * SECTOR_LEN,
            Store::Image(image) => image.measure()?,
        };
        let len = match len {
            Some(len) if !len.is_multiple_of(block_len.into()) => {
                return Err(ResizeError::Ragged(block_len));
            }
            Some(len) if len < present => return Err(ResizeError::WouldShrink(present)),
            len => len.unwrap_or(present),
        };
        // The store may have been cut short beneath us.
        if sectors_in(len, block_len) < self.sectors() {
            return Err(ResizeError::WouldShrink(self.sectors() * SECTOR_LEN));
        }
        if let Store::Image(image) = &self.store {
            if len > present && (image.read_only || image.geometry.is_device) {
                return Err(ResizeError::Fixed);
            }
            if len > present && image.is_away() {
                return Err(ResizeError::Away);
            }
            image.adopt_len(len, present, &self.counters.syncs)?;
        }
        self.sectors.store(sectors_in(len, block_len), Release);
        Ok((self.sectors() * SECTOR_LEN, self.status.config_notice.announce()))
    }
}

/// A tail of less than a block is not served.
fn sectors_in(len: u64, block_len: u32) -> u64 {
    (len - len % u64::from(block_len)) / SECTOR_LEN
}
