//! What a disk's data is kept on.

mod format;
mod geometry;
mod identity;
mod lock;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use format::ForeignFormat;
use gangway_session::Counter;
#[cfg(test)]
pub(crate) use geometry::Direct;
pub(crate) use geometry::Geometry;
pub(crate) use identity::Identity;
pub use identity::{BLKGETDISKSEQ, DiskId};
use lock::Lock;
pub use lock::LockHolder;
use rustix::fs::{Advice, fadvise};

use crate::claims::Claims;
use crate::syncs::Syncs;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the image {}: {cause}", path.display())]
pub struct ImageError {
    path: PathBuf,
    cause: Cause,
}

impl ImageError {
    /// Another process has the lock, and may be on its way out.
    pub fn is_busy(&self) -> bool {
        self.cause.is_busy()
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(&self.cause, Cause::Io(error) if error.kind() == io::ErrorKind::PermissionDenied)
    }
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("it is neither a file nor a block device")]
    WrongType,
    #[error("it is smaller than one sector")]
    TooSmall,
    #[error("its file system has no direct I/O; set direct=off")]
    NoDirect,
    #[error("it is in use, and locked by another device or program")]
    InUse,
    #[error("it cannot be locked ({0}); set lock=off")]
    NoLocks(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Cause {
    fn is_busy(&self) -> bool {
        matches!(self, Self::InUse)
    }
}

#[derive(Clone, Copy)]
pub struct ImageOptions {
    /// With no wish, the page cache is bypassed wherever the store allows.
    pub direct: Option<bool>,
    pub read_only: bool,
    pub lock: bool,
    /// The guest runs elsewhere until it starts a queue here.
    pub is_incoming: bool,
    /// The operator vouches that the image is raw, whatever it looks like.
    pub is_raw: bool,
    /// The guest's sector size.
    pub block_len: u32,
}

pub enum Store {
    /// Completes every request and touches no data. `len` is its size at the start.
    Null {
        len: u64,
    },
    Image(Box<Image>),
}

/// A raw image or a block device.
pub struct Image {
    path: PathBuf,
    file: Arc<File>,
    /// The same file without O_DIRECT, if it can end in the middle of a block.
    cached: Option<Arc<File>>,
    lock: Lock,
    /// The guest runs elsewhere, and its back end there has the lock.
    is_away: AtomicBool,
    len: AtomicU64,
    pub(crate) identity: Identity,
    pub(crate) file_system: u64,
    pub(crate) geometry: Geometry,
    pub(crate) read_only: bool,
    pub(crate) claims: Claims,
    pub(crate) syncs: Syncs,
    /// The syncs and the cache misses that are under way.
    pub(crate) awaited: AtomicUsize,
    /// What the image looked like when it was opened, unless it is vouched for. Nothing but a
    /// message may depend on that.
    resembles: Option<ForeignFormat>,
}

impl Image {
    pub fn open(path: &Path, options: ImageOptions) -> Result<Self, ImageError> {
        Self::try_open(path, options).map_err(|cause| ImageError { path: path.to_owned(), cause })
    }

    fn try_open(path: &Path, options: ImageOptions) -> Result<Self, Cause> {
        // Checked first, because opening a FIFO would wait for its other end.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Cause::WrongType);
        }
        let open = |path: &Path| File::options().read(true).write(!options.read_only).open(path);
        let file = open(path)?;
        let len = (&file).seek(SeekFrom::End(0))?;
        if len < options.block_len.into() {
            return Err(Cause::TooSmall);
        }
        let resembles = if options.is_raw { None } else { ForeignFormat::guess(&file)? };
        let geometry = Geometry::set_up(&file, kind.is_block_device(), options.direct)?;
        let may_have_tail = kind.is_file() && geometry.coarse_block_len().is_some();
        let again = || open(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())));
        let (cached, file) = (may_have_tail.then(again).transpose()?.map(Arc::new), Arc::new(file));
        let files = [&file].into_iter().chain(&cached).filter(|_| options.lock).cloned();
        let lock = Lock::new(files.collect(), options.read_only);
        if !options.is_incoming {
            lock.take()?;
        }
        Ok(Self {
            identity: Identity::of(&file, path, !options.read_only)?,
            file_system: file.metadata()?.dev(),
            path: path.to_owned(),
            file,
            cached,
            lock,
            is_away: options.is_incoming.into(),
            len: len.into(),
            geometry,
            read_only: options.read_only,
            claims: Claims::default(),
            syncs: Syncs::default(),
            awaited: 0.into(),
            resembles,
        })
    }

    pub fn foreign_header(&self) -> Option<String> {
        self.resembles.map(|format| format!("{} {format}", self.path.display()))
    }

    /// Who would keep a disk from locking this image.
    pub fn lock_holder(&self, read_only: bool) -> Result<Option<LockHolder>, ImageError> {
        lock::holder(&self.file, read_only).map_err(|cause| self.blame(cause))
    }

    /// The bytes that its store has yet to find room for, and those that are free there.
    pub fn holes_and_room(&self) -> io::Result<(u64, u64)> {
        const BLOCK_LEN: u64 = 512;
        let (file, store) = (self.file.metadata()?, rustix::fs::fstatvfs(&self.file)?);
        let holes = file.len().saturating_sub(file.blocks() * BLOCK_LEN);
        Ok((holes, store.f_bavail.saturating_mul(store.f_frsize)))
    }

    fn blame(&self, cause: Cause) -> ImageError {
        ImageError { path: self.path.clone(), cause }
    }

    pub(crate) fn locks_others_out(&self) -> bool {
        self.lock.is_exclusive()
    }

    pub(crate) fn is_asked_for(&self) -> bool {
        !self.is_away() && self.lock.is_asked_for()
    }

    pub(crate) fn is_away(&self) -> bool {
        self.is_away.load(Relaxed)
    }

    /// Makes sure that nobody else does I/O for the guest. It blocks.
    pub(crate) fn take_over(&self, inflight_log: Option<u64>) -> Result<(), ImageError> {
        let attempt = || {
            if self.is_away() {
                self.lock.take_over()?;
                self.is_away.store(false, Relaxed);
                // Another host may have written to the store.
                fadvise(&self.file, 0, None, Advice::DontNeed).map_err(io::Error::from)?;
            }
            inflight_log.map_or(Ok(()), |id| self.lock.fence(id))
        };
        attempt().map_err(|cause| self.blame(cause))
    }

    pub(crate) fn hand_over(&self) {
        self.is_away.store(true, Relaxed);
        self.lock.release();
    }

    #[inline]
    pub(crate) fn file(&self, for_tail: bool) -> &Arc<File> {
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

    /// Grows the file if it is shorter than `len`. No crash may undo that once the guest knows.
    pub(crate) fn adopt_len(&self, len: u64, present: u64, syncs: &Counter) -> io::Result<()> {
        if len > present {
            self.file.set_len(len)?;
            self.sync(syncs)?;
        }
        self.len.store(len, Relaxed);
        Ok(())
    }

    pub(crate) fn sync(&self, count: &Counter) -> io::Result<()> {
        Ok(self.syncs.run(|| {
            count.add(1);
            rustix::fs::fdatasync(&self.file)
        })?)
    }
}
