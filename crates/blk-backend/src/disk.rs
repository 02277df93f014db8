//! What the queues of a device and its operator share.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use gangway_poll::Throttle;
use gangway_session::{Condition, DeviceStatus, Trouble};
use gangway_vring::DeviceStamp;

use crate::health::Health;
use crate::helpers::Helpers;
use crate::slots::Allowance;
use crate::store::Identity;
use crate::write_cache::WriteCache;
use crate::{BlkCounters, DiskId, Image, ImageError, Latencies, SECTOR_LEN, SERIAL_LEN, Store};

/// What becomes of a write for which the store has no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnFull {
    Wait,
    Fail,
}

#[derive(Clone)]
pub struct BlkOptions {
    /// Cut to [`SERIAL_LEN`] bytes.
    pub serial: String,
    pub read_only: bool,
    /// The guest may free the store's space.
    pub discard: bool,
    pub on_full: OnFull,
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
    pub throttle: Arc<Throttle>,
    pub latencies: Latencies,
    pub(crate) slots: Arc<Allowance>,
    pub(crate) helpers: Arc<Helpers>,
    pub(crate) health: Arc<Health>,
    pub(crate) write_cache: WriteCache,
    /// The ID of a disk whose guests may carry on here, or zero.
    resumes: AtomicU64,
    /// Whether a guest's queues run. Held while the image's lock changes hands.
    is_in_use: Mutex<bool>,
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
            throttle: Arc::new(Throttle::new(options.iops, options.bandwidth)),
            latencies: Latencies::default(),
            slots: Arc::default(),
            helpers: Arc::default(),
            health: Arc::default(),
            write_cache: WriteCache::default(),
            resumes: 0.into(),
            is_in_use: false.into(),
            sectors: sectors_in(len, options.block_len).into(),
            resizing: Mutex::default(),
            options,
        }
    }

    #[inline]
    pub(crate) fn sectors(&self) -> u64 {
        self.sectors.load(Acquire)
    }

    /// The bytes that the guest sees.
    pub fn size(&self) -> u64 {
        self.sectors() * SECTOR_LEN
    }

    /// The bytes at the image's end that make no whole block.
    pub fn unserved_tail(&self) -> u64 {
        self.image().map_or(0, |image| image.len() % u64::from(self.options.block_len))
    }

    pub fn image(&self) -> Option<&Image> {
        match &self.store {
            Store::Image(image) => Some(image),
            Store::Null { .. } => None,
        }
    }

    pub fn id(&self) -> DiskId {
        self.identity().id
    }

    pub(crate) fn identity(&self) -> &Identity {
        self.image().map_or(&Identity::NULL, |image| &image.identity)
    }

    /// The operator vouches that this disk has the data of that other one.
    pub fn set_resumes(&self, other: Option<DiskId>) {
        self.resumes.store(other.map_or(0, |id| id.0), Relaxed);
    }

    /// Whether a guest of the disk with this stamp may carry on here. It may block.
    pub(crate) fn succeeds(&self, stamp: DeviceStamp) -> bool {
        stamp[0] == self.resumes.load(Relaxed) || self.identity().is(stamp)
    }

    /// What keeps its requests from succeeding.
    pub fn trouble(&self) -> Option<Trouble> {
        let Store::Image(image) = &self.store else { return None };
        let lost = image.syncs.failure().map(|error| {
            let cause = format_args!("its store has lost writes, so every flush fails: {error}");
            Trouble::new(Condition::StoreFailing, cause)
        });
        lost.or_else(|| self.health.trouble(Instant::now()))
    }

    /// Whether its store is taking long over a request.
    pub fn is_lagging(&self) -> bool {
        self.health.lags_since().is_some()
    }

    pub fn may_sync_slowly(&self) -> bool {
        let Store::Image(image) = &self.store else { return false };
        !image.read_only && !image.geometry.in_memory
    }

    /// A guest starts a queue here. It blocks.
    pub(crate) fn take_over(&self, inflight_log: Option<u64>) -> Result<(), ImageError> {
        let mut is_in_use = self.is_in_use();
        if let Store::Image(image) = &self.store {
            image.take_over(inflight_log)?;
        }
        *is_in_use = true;
        Ok(())
    }

    pub(crate) fn rest(&self) {
        *self.is_in_use() = false;
    }

    pub(crate) fn is_asked_for(&self) -> bool {
        let is_at_rest = self.is_in_use.try_lock().is_ok_and(|is_in_use| !*is_in_use);
        is_at_rest && matches!(&self.store, Store::Image(image) if image.is_asked_for())
    }

    /// Flushes the image and unlocks it, for the guest's next back end. It blocks.
    pub(crate) fn hand_over_if_at_rest(&self) {
        let is_in_use = self.is_in_use();
        let (Store::Image(image), false) = (&self.store, *is_in_use) else { return };
        // The next host does not see this one's page cache.
        match self.sync() {
            Ok(()) => image.hand_over(),
            Err(error) => {
                self.status.warn(format_args!("cannot flush, so the image stays locked: {error}"));
            }
        }
    }

    /// Flushes the image and unlocks it for good, whoever still has a reference to the disk. Its
    /// queues must have stopped. It blocks.
    pub fn close(&self) -> io::Result<()> {
        let (_no_resize, outcome) = (self.resizing.lock(), self.sync());
        if let Store::Image(image) = &self.store {
            image.hand_over();
        }
        outcome
    }

    fn is_in_use(&self) -> MutexGuard<'_, bool> {
        self.is_in_use.lock().expect("nothing panics under this lock")
    }

    /// Makes every completed write durable. It blocks.
    pub fn sync(&self) -> io::Result<()> {
        match &self.store {
            Store::Image(image) if !image.read_only => image.sync(&self.counters.syncs),
            _ => Ok(()),
        }
    }

    /// Grows the store to `len` and then by `growth`. With neither, it takes over the size that the
    /// store has by now. Returns the disk's size, and whether a VMM was told. It blocks.
    pub fn resize(
        &self,
        len: Option<u64>,
        growth: Option<u64>,
    ) -> Result<(u64, bool), ResizeError> {
        let _one_at_a_time = self.resizing.lock();
        let len = growth.map(|more| len.unwrap_or(self.size()).saturating_add(more)).or(len);
        let block_len = self.options.block_len;
        let present = match &self.store {
            Store::Null { .. } => self.size(),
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
            return Err(ResizeError::WouldShrink(self.size()));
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
        Ok((self.size(), self.status.config_notice.announce()))
    }
}

/// A tail of less than a block is not served.
fn sectors_in(len: u64, block_len: u32) -> u64 {
    (len - len % u64::from(block_len)) / SECTOR_LEN
}
