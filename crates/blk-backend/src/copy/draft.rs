//! The target of a copy. A file gets its name only once it is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gangway_qcow2::Medium;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::Image;
use crate::store::{Access, Cause, ImageFile};

const ACCESS: Access = Access { direct: None, read_only: false, lock: true };

pub(super) struct Draft {
    pub(super) file: Arc<ImageFile>,
    pub(super) name: Name,
}

/// Deletes its file when it is dropped, unless it is kept.
pub(super) struct Name {
    wanted: PathBuf,
    /// `None` for a block device.
    present: Option<PathBuf>,
}

impl Draft {
    /// Only with `may_overwrite` can `path` be a block device. It must not be any other file.
    pub(super) fn new(path: &Path, like: &Image, may_overwrite: bool) -> io::Result<Self> {
        let explain = |cause: Cause| io::Error::other(format!("{}: {cause}", path.display()));
        let mut name = Name { wanted: path.to_owned(), present: None };
        let file = match path.symlink_metadata().map(|_| path.metadata()) {
            Ok(Ok(found)) if found.file_type().is_block_device() && may_overwrite => {
                // That refuses one which is mounted.
                File::options().read(true).write(true).custom_flags(libc::O_EXCL).open(path)
            }
            Ok(_) => Err(io::Error::other("it exists")),
            Err(_) => name.create(like),
        };
        let file = file.map_err(Cause::Io).and_then(|file| ImageFile::new(file, ACCESS)?.locked());
        Ok(Self { file: Arc::new(file.map_err(explain)?), name })
    }
}

impl Name {
    fn create(&mut self, like: &Image) -> io::Result<File> {
        let mut partial = self.wanted.clone();
        partial.as_mut_os_string().push(".partial");
        // One that a killed daemon has left is not locked.
        match ImageFile::open(&partial, ACCESS).and_then(ImageFile::locked) {
            Ok(_left_over) => fs::remove_file(&partial)?,
            Err(Cause::Io(error)) if error.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(io::Error::other(format!("its .partial file: {cause}"))),
        }
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&partial)?;
        self.present = Some(partial);
        let source = like.file.handle(false).metadata()?;
        // Its group may be another, so only an image that all can read gives others any right.
        if source.is_file() && source.mode() & 0o004 != 0 {
            file.set_permissions(Permissions::from_mode(0o644))?;
        }
        Ok(file)
    }

    /// The file must have been synced.
    pub(super) fn publish(&mut self) -> io::Result<()> {
        let Some(present) = &mut self.present else { return Ok(()) };
        match renameat_with(CWD, &*present, CWD, &self.wanted, RenameFlags::NOREPLACE) {
            // NFS lacks that flag.
            Err(Errno::INVAL) if !self.wanted.exists() => fs::rename(&*present, &self.wanted)?,
            outcome => outcome?,
        }
        present.clone_from(&self.wanted);
        File::open(self.wanted.with_file_name("."))?.sync_all()
    }

    pub(super) fn keep(mut self) {
        self.present = None;
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        // The failure that has led here is the one to report.
        let _ = self.present.as_ref().map(fs::remove_file);
    }
}

/// A draft is of no use until its last sync, so it needs no other.
pub(super) struct Unsynced(pub(super) Arc<ImageFile>);

impl Medium for Unsynced {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn can_grow(&self) -> bool {
        self.0.can_grow()
    }

    fn grow(&self, size: u64) -> io::Result<()> {
        self.0.grow(size)
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(offset, bytes)
    }

    fn zero(&self, range: Range<u64>, may_unmap: bool) -> io::Result<()> {
        self.0.zero(range, may_unmap)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
