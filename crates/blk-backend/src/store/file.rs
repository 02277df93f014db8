//! One open file or block device: an image, a backing file, or the target of a copy.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::error::Cause;
use super::geometry::Geometry;
use super::lock::Lock;
use crate::syncs::Syncs;
use crate::tracker::Tracker;

#[derive(Clone, Copy)]
pub(crate) struct Access {
    /// With no wish, the page cache is bypassed wherever the store allows.
    pub(crate) direct: Option<bool>,
    pub(crate) read_only: bool,
    /// Whether it has a lock to take.
    pub(crate) lock: bool,
}

pub(crate) struct ImageFile {
    file: Arc<File>,
    /// The same file without O_DIRECT, if it can end in the middle of a block.
    cached: Option<Arc<File>>,
    pub(super) lock: Lock,
    pub(super) len: AtomicU64,
    pub(crate) file_system: u64,
    pub(crate) geometry: Geometry,
    pub(crate) syncs: Syncs,
    /// The syncs and the cache misses that are under way.
    pub(crate) awaited: AtomicUsize,
    /// That of a copy which is under way.
    tracker: Mutex<Option<Arc<Tracker>>>,
    is_tracked: AtomicBool,
}

/// A path that leads to an open file, whatever becomes of its own.
pub(super) fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl ImageFile {
    pub(crate) fn open(path: &Path, access: Access) -> Result<Self, Cause> {
        // Checked first, because opening a FIFO would wait for its other end.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Cause::WrongType);
        }
        Self::new(File::options().read(true).write(!access.read_only).open(path)?, access)
    }

    pub(crate) fn new(file: File, access: Access) -> Result<Self, Cause> {
        let (len, is_device) =
            ((&file).seek(SeekFrom::End(0))?, file.metadata()?.file_type().is_block_device());
        let geometry = Geometry::set_up(&file, is_device, access.direct)?;
        let may_have_tail = !is_device && geometry.coarse_block_len().is_some();
        let again = || File::options().read(true).write(!access.read_only).open(path_of(&file));
        let (cached, file) = (may_have_tail.then(again).transpose()?.map(Arc::new), Arc::new(file));
        let files = [&file].into_iter().chain(&cached).filter(|_| access.lock).cloned();
        Ok(Self {
            lock: Lock::new(files.collect(), access.read_only),
            file_system: file.metadata()?.dev(),
            file,
            cached,
            len: len.into(),
            geometry,
            syncs: Syncs::default(),
            awaited: 0.into(),
            tracker: Mutex::default(),
            is_tracked: false.into(),
        })
    }

    /// Fails at once if it is in use.
    pub(crate) fn locked(self) -> Result<Self, Cause> {
        self.lock.take().map(|()| self)
    }

    #[inline]
    pub(crate) fn handle(&self, for_tail: bool) -> &Arc<File> {
        self.cached.as_ref().filter(|_| for_tail).unwrap_or(&self.file)
    }

    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.len.load(Relaxed)
    }

    /// Where the last whole block of direct I/O ends.
    #[inline]
    pub(crate) fn tail(&self) -> u64 {
        self.geometry.coarse_block_len().map_or(u64::MAX, |block_len| self.len() & !(block_len - 1))
    }

    /// Asks the store for its size.
    pub(crate) fn measure(&self) -> io::Result<u64> {
        (&*self.file).seek(SeekFrom::End(0))
    }

    pub(crate) fn track(&self, tracker: Option<Arc<Tracker>>) {
        let mut slot = self.tracker.lock().expect("nothing panics under this lock");
        self.is_tracked.store(tracker.is_some(), SeqCst);
        *slot = tracker;
    }

    #[inline]
    pub(crate) fn tracker(&self) -> Option<Arc<Tracker>> {
        let look = || self.tracker.lock().expect("nothing panics under this lock").clone();
        self.is_tracked.load(SeqCst).then(look)?
    }

    /// Call it after each attempt to change these bytes of the file.
    #[inline]
    pub(crate) fn note_change(&self, bytes: &Range<u64>) {
        self.tracker().inspect(|tracker| tracker.note_change(bytes));
    }
}
