//! What the queues of a device and its operator share.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use gangway_poll::Throttle;
use gangway_session::{Condition, DeviceStatus, Trouble};
use gangway_vring::DeviceStamp;

use crate::allowance::Allowance;
use crate::health::Health;
use crate::helpers::Helpers;
use crate::options::BlkOptions;
use crate::store::Identity;
use crate::traffic::Traffic;
use crate::write_cache::WriteCache;
use crate::{
    BlkCounters, DiskId, Image, ImageError, Latencies, Operation, Purpose, SECTOR_LEN, SERIAL_LEN,
    Store,
};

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
    #[error("it is paused, or being copied or resized")]
    Busy,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Disk {
    pub status: Arc<DeviceStatus>,
    pub counters: Arc<BlkCounters>,
    pub(crate) traffic: Arc<Traffic>,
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
    /// The ID that its last guest was given.
    known_as: AtomicU64,
    /// Held while the image or its lock changes hands.
    tenancy: Mutex<Tenancy>,
    /// The guest runs elsewhere, and its back end there has the lock.
    is_away: AtomicBool,
    /// The last one, which may have ended.
    operation: Mutex<Option<Arc<Operation>>>,
    sectors: AtomicU64,
    resizing: Mutex<()>,
}

#[derive(Default)]
struct Tenancy {
    /// A guest's queues run.
    is_in_use: bool,
    inflight_log: Option<u64>,
}

impl Disk {
    pub fn new(name: String, store: Store, options: BlkOptions) -> Self {
        let serial = options.serial.as_bytes();
        let (len, image): (u64, Option<Arc<Image>>) = match store {
            Store::Null { len } => (len, None),
            Store::Image(image) => (image.len(), Some(image.into())),
        };
        Self {
            status: Arc::new(DeviceStatus::new(name)),
            counters: Arc::default(),
            is_away: image.as_ref().is_some_and(|image| image.options.is_incoming).into(),
            traffic: Traffic::new(image),
            serial: std::array::from_fn(|at| serial.get(at).copied().unwrap_or(0)),
            throttle: Arc::new(Throttle::new(options.iops, options.bandwidth)),
            latencies: Latencies::default(),
            slots: Arc::default(),
            helpers: Arc::default(),
            health: Arc::default(),
            write_cache: WriteCache::default(),
            resumes: 0.into(),
            known_as: 0.into(),
            tenancy: Mutex::default(),
            operation: Mutex::default(),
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

    /// A move gives it another.
    pub fn image(&self) -> Option<Arc<Image>> {
        self.traffic.image()
    }

    pub fn id(&self) -> DiskId {
        DiskId(self.stamp()[0])
    }

    pub(crate) fn stamp(&self) -> DeviceStamp {
        self.image().map_or(Identity::NULL.stamp(), |image| image.identity.stamp())
    }

    /// What a guest that connects again will say that it has had.
    pub(crate) fn known_as(&self) -> DiskId {
        let ids = [&self.known_as, &self.resumes].map(|id| id.load(Relaxed));
        ids.into_iter().find(|&id| id != 0).map_or(self.id(), DiskId)
    }

    /// The operator vouches that this disk has the data of that other one.
    pub fn set_resumes(&self, other: Option<DiskId>) {
        self.resumes.store(other.map_or(0, |id| id.0), Relaxed);
    }

    /// Whether a guest of the disk with this stamp may carry on here. It may block.
    pub(crate) fn succeeds(&self, stamp: DeviceStamp) -> bool {
        stamp[0] == self.resumes.load(Relaxed)
            || self.image().map_or(Identity::NULL.is(stamp), |it| it.identity.is(stamp))
    }

    /// What keeps its requests from succeeding.
    pub fn trouble(&self) -> Option<Trouble> {
        if self
            .operation()
            .is_some_and(|it| it.purpose == Purpose::Pause && it.ensure_running().is_ok())
        {
            return Some(Trouble::new(
                Condition::Paused,
                "it is paused, and its guest's requests wait",
            ));
        }
        let lost = self.image()?.file.syncs.failure().map(|error| {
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
        self.image().is_some_and(|image| !image.options.read_only && !image.file.geometry.in_memory)
    }

    /// A guest starts a queue here. It blocks.
    pub(crate) fn take_over(&self, inflight_log: Option<u64>) -> Result<(), ImageError> {
        let mut tenancy = self.tenancy();
        if let Some(image) = self.image().filter(|_| self.is_away.load(Relaxed)) {
            let image = image.take_over()?;
            // It may have been resized meanwhile, and the guest knows.
            self.sectors.fetch_max(sectors_in(image.len(), self.options.block_len), Release);
            self.traffic.replace_image(image);
            self.is_away.store(false, Relaxed);
        }
        self.image().map_or(Ok(()), |image| image.fence(inflight_log))?;
        *tenancy = Tenancy { is_in_use: true, inflight_log };
        self.known_as.store(self.id().0, Relaxed);
        Ok(())
    }

    pub(crate) fn rest(&self) {
        self.tenancy().is_in_use = false;
    }

    pub(crate) fn is_asked_for(&self) -> bool {
        let is_at_rest = self.tenancy.try_lock().is_ok_and(|tenancy| !tenancy.is_in_use);
        is_at_rest
            && !self.is_away.load(Relaxed)
            && self.image().is_some_and(|it| it.is_asked_for())
    }

    /// Flushes the image and unlocks it, for the guest's next back end. It blocks.
    pub(crate) fn hand_over_if_at_rest(&self) {
        let tenancy = self.tenancy();
        if tenancy.is_in_use {
            return;
        }
        // The next host does not see this one's page cache.
        match self.sync() {
            Ok(()) => self.let_go("its guest has migrated"),
            Err(error) => {
                self.status.warn(format_args!("cannot flush, so the image stays locked: {error}"));
            }
        }
    }

    /// Flushes the image and unlocks it for good, whoever still has a reference to the disk. Its
    /// queues must have stopped. It blocks.
    pub fn close(&self) -> io::Result<()> {
        let (_no_resize, _no_move, outcome) = (self.resizing.lock(), self.tenancy(), self.sync());
        self.let_go("the disk has stopped");
        outcome
    }

    fn let_go(&self, cause: &str) {
        let Some(image) = self.image() else { return };
        self.is_away.store(true, Relaxed);
        self.operation().inspect(|operation| _ = operation.cancel(cause));
        image.hand_over();
    }

    /// The disk must be held. It goes on with `heir` if `commit` succeeds.
    pub(crate) fn change_image(
        &self,
        heir: Image,
        commit: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let (tenancy, id) = (self.tenancy(), self.known_as());
        heir.fence(tenancy.inflight_log).map_err(io::Error::other)?;
        commit()?;
        self.set_resumes(Some(id));
        self.traffic.replace_image(heir).inspect(|old| old.hand_over());
        Ok(())
    }

    /// The last pause, snapshot or move, which may have ended.
    pub fn operation(&self) -> Option<Arc<Operation>> {
        self.operation.lock().expect("nothing panics under this lock").clone()
    }

    pub(crate) fn begin(&self, purpose: Purpose, path: PathBuf) -> io::Result<Arc<Operation>> {
        let no_resize = self.resizing.try_lock();
        let mut last = self.operation.lock().expect("nothing panics under this lock");
        if no_resize.is_err() || last.as_ref().is_some_and(|it| it.ensure_running().is_ok()) {
            return Err(io::Error::other(ResizeError::Busy));
        }
        if self.is_away.load(Relaxed) {
            return Err(io::Error::other(ResizeError::Away));
        }
        Ok(Arc::clone(last.insert(Arc::new(Operation::new(
            purpose,
            path,
            Arc::clone(&self.traffic),
        )))))
    }

    fn tenancy(&self) -> MutexGuard<'_, Tenancy> {
        self.tenancy.lock().expect("nothing panics under this lock")
    }

    /// Makes every completed write durable. It blocks.
    pub fn sync(&self) -> io::Result<()> {
        let image = self.image().filter(|image| !image.options.read_only);
        image.map_or(Ok(()), |image| image.sync(&self.counters.syncs))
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
        if self.operation().is_some_and(|operation| operation.ensure_running().is_ok()) {
            return Err(ResizeError::Busy);
        }
        let image = self.image();
        let present = image.as_ref().map_or(Ok(self.size()), |image| image.measure())?;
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
        if let Some(image) = image {
            if len > present && !image.can_grow() {
                return Err(ResizeError::Fixed);
            }
            if len > present && self.is_away.load(Relaxed) {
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
