//! What a disk's data is kept on.

mod blocking;
mod error;
mod file;
mod format;
mod geometry;
mod identity;
mod lock;
mod qcow2;

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use error::Cause;
pub use error::ImageError;
pub(crate) use file::{Access, ImageFile};
use format::ForeignFormat;
pub use format::Format;
use gangway_qcow2::{Extent, Medium, Place};
use gangway_session::Counter;
#[cfg(test)]
pub(crate) use geometry::Direct;
pub(crate) use geometry::Geometry;
pub(crate) use identity::Identity;
pub use identity::{BLKGETDISKSEQ, DiskId};
pub use lock::LockHolder;
use qcow2::Terms;
pub(crate) use qcow2::{Qcow2, Zeroes};
use rustix::fs::{Advice, fadvise};

use crate::claims::Claims;

#[derive(Clone)]
pub struct ImageOptions {
    /// With no wish, the page cache is bypassed wherever the store allows.
    pub direct: Option<bool>,
    pub read_only: bool,
    pub lock: bool,
    /// The guest runs elsewhere until it starts a queue here.
    pub is_incoming: bool,
    /// With none it is raw, but nobody vouches for that.
    pub format: Option<Format>,
    /// The files, and the directories of files, that may be backing files.
    pub backing: Vec<PathBuf>,
    /// The guest's sector size.
    pub block_len: u32,
}

impl ImageOptions {
    fn access(&self) -> Access {
        Access { direct: self.direct, read_only: self.read_only, lock: self.lock }
    }
}

pub enum Store {
    /// Completes every request and touches no data. `len` is its size at the start.
    Null {
        len: u64,
    },
    Image(Box<Image>),
}

/// A raw or qcow2 image, in a file or on a block device.
pub struct Image {
    pub(crate) path: PathBuf,
    pub(crate) options: ImageOptions,
    pub(crate) file: Arc<ImageFile>,
    pub(crate) qcow2: Option<Arc<Qcow2>>,
    pub(crate) identity: Identity,
    pub(crate) claims: Claims,
    /// What the image looked like when it was opened, unless it has a `format`. Nothing but a
    /// message may depend on that.
    resembles: Option<ForeignFormat>,
}

impl Image {
    pub fn open(path: &Path, options: &ImageOptions) -> Result<Self, ImageError> {
        let attempt = |options: &ImageOptions| {
            let file = ImageFile::open(path, options.access())?;
            let file = if options.is_incoming { file } else { file.locked()? };
            Self::new(
                path,
                options.clone(),
                Arc::new(file),
                !options.read_only,
                !options.is_incoming,
            )
        };
        let outcome = match attempt(options) {
            Err(Cause::NoDirect) if options.direct.is_none() => {
                attempt(&ImageOptions { direct: Some(false), ..options.clone() })
            }
            outcome => outcome,
        };
        outcome.map_err(|cause| cause.at(path))
    }

    /// Finds what would keep it from being opened, but for locks. It changes nothing.
    pub fn inspect(path: &Path, options: &ImageOptions) -> Result<Self, ImageError> {
        let options =
            ImageOptions { lock: false, direct: options.direct.or(Some(false)), ..options.clone() };
        let file = ImageFile::open(path, Access { read_only: true, ..options.access() });
        let image = file.and_then(|file| Self::new(path, options, Arc::new(file), false, false));
        image.map_err(|cause| cause.at(path))
    }

    fn new(
        path: &Path,
        options: ImageOptions,
        file: Arc<ImageFile>,
        may_mark: bool,
        is_ours: bool,
    ) -> Result<Self, Cause> {
        let terms = Terms { allowed: &options.backing, access: options.access(), is_ours };
        let qcow2 =
            (options.format == Some(Format::Qcow2)).then(|| Qcow2::open(path, &file, &terms));
        let qcow2 = qcow2.transpose()?.map(Arc::new);
        if qcow2.as_ref().map_or(file.len(), |it| it.chain.size()) < options.block_len.into() {
            return Err(Cause::TooSmall);
        }
        Ok(Self {
            resembles: if options.format.is_some() { None } else { ForeignFormat::guess(&*file)? },
            identity: Identity::of(file.handle(false), path, may_mark)?,
            path: path.to_owned(),
            options,
            file,
            qcow2,
            claims: Claims::default(),
        })
    }

    pub fn id(&self) -> DiskId {
        self.identity.id
    }

    pub fn foreign_header(&self) -> Option<String> {
        self.resembles.map(|format| format!("{} {format}", self.path.display()))
    }

    /// Who would keep a disk from locking this image.
    pub fn lock_holder(&self, read_only: bool) -> Result<Option<LockHolder>, ImageError> {
        lock::holder(self.file.handle(false), read_only).map_err(|cause| cause.at(&self.path))
    }

    /// The bytes that its store has yet to find room for, and those that are free there.
    pub fn holes_and_room(&self) -> io::Result<(u64, u64)> {
        const BLOCK_LEN: u64 = 512;
        let file = self.file.handle(false);
        let (status, store) = (file.metadata()?, rustix::fs::fstatvfs(file)?);
        let len = if status.is_file() { self.len() } else { 0 };
        Ok((
            len.saturating_sub(status.blocks() * BLOCK_LEN),
            store.f_bavail.saturating_mul(store.f_frsize),
        ))
    }

    pub(crate) fn locks_others_out(&self) -> bool {
        self.file.lock.is_exclusive()
    }

    pub(crate) fn is_asked_for(&self) -> bool {
        self.file.lock.is_asked_for()
    }

    /// Takes the lock back from the guest's last daemon, and reads anew what that may have changed.
    /// It blocks.
    pub(crate) fn take_over(&self) -> Result<Self, ImageError> {
        let attempt = || {
            self.file.lock.take_over()?;
            self.file.size()?;
            fadvise(self.file.handle(false), 0, None, Advice::DontNeed).map_err(io::Error::from)?;
            Self::new(&self.path, self.options.clone(), Arc::clone(&self.file), false, true)
        };
        attempt().map_err(|cause| cause.at(&self.path))
    }

    /// Makes sure that nobody else does I/O for the guest with this inflight log. It blocks.
    pub(crate) fn fence(&self, inflight_log: Option<u64>) -> Result<(), ImageError> {
        inflight_log.map_or(Ok(()), |id| self.file.lock.fence(id)).map_err(|it| it.at(&self.path))
    }

    pub(crate) fn hand_over(&self) {
        self.file.lock.release();
    }

    /// The disk's, in bytes.
    pub(crate) fn len(&self) -> u64 {
        self.qcow2.as_ref().map_or(self.file.len(), |qcow2| qcow2.chain.size())
    }

    /// Layer 0 is the image's own file.
    #[inline]
    pub(crate) fn layer(&self, number: usize) -> &ImageFile {
        match (&self.qcow2, number.checked_sub(1)) {
            (Some(qcow2), Some(position)) => &qcow2.backing_files[position],
            _ => &self.file,
        }
    }

    /// The size that the disk could have without growing its image.
    pub(crate) fn measure(&self) -> io::Result<u64> {
        if self.qcow2.is_some() { Ok(self.len()) } else { self.file.measure() }
    }

    pub(crate) fn can_grow(&self) -> bool {
        !self.options.read_only && (self.qcow2.is_some() || self.file.can_grow())
    }

    /// Grows the image if it is shorter than `len`. No crash may undo that once the guest knows.
    pub(crate) fn adopt_len(&self, len: u64, present: u64, syncs: &Counter) -> io::Result<()> {
        match &self.qcow2 {
            Some(qcow2) if len > present => return qcow2.chain.grow(len),
            Some(_) => return Ok(()),
            None if len > present => {
                self.file.handle(false).set_len(len)?;
                self.sync(syncs)?;
            }
            None => {}
        }
        self.file.len.store(len, Relaxed);
        Ok(())
    }

    pub(crate) fn sync(&self, count: &Counter) -> io::Result<()> {
        Ok(self.file.syncs.run(|| {
            count.add(1);
            rustix::fs::fdatasync(self.file.handle(false))
        })?)
    }

    /// Reads what the guest would. It blocks, as does the next.
    pub(crate) fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        match &self.qcow2 {
            Some(qcow2) => qcow2.chain.read(offset, bytes),
            None => self.file.read(offset, bytes),
        }
    }

    /// How many of these bytes of the disk, from the first on, are known to have no data.
    pub(crate) fn hole_len(&self, bytes: Range<u64>) -> io::Result<u64> {
        let whole = Extent {
            place: Place::Data { layer: 0, offset: bytes.start },
            len: bytes.end - bytes.start,
        };
        let Extent { place, len } =
            self.qcow2.as_ref().map_or(Ok(whole), |it| it.chain.find(bytes))?;
        Ok(match place {
            Place::Zero => len,
            Place::Data { layer, offset } => {
                len.min(self.layer(layer).end_of_hole(offset).saturating_sub(offset))
            }
            Place::Compressed { .. } => 0,
        })
    }
}
