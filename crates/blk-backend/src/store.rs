//! What a disk's data is kept on.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gangway_poll::{SECTOR_LEN, Transfer};
use rustix::fs::{AtFlags, OFlags, StatxFlags};

#[derive(Debug, thiserror::Error)]
#[error("cannot use the image {}: {cause}", path.display())]
pub struct OpenError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("it is neither a file nor a block device")]
    WrongType,
    #[error("it is smaller than one sector")]
    TooSmall,
    #[error("its direct I/O works in blocks of {0} bytes, not 512; set direct=off")]
    CoarseBlocks(u32),
    #[error("its file system has no direct I/O; set direct=off")]
    NoDirect,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A raw image, a block device, or nothing at all.
pub struct Store {
    /// `None` for a store that completes every request and touches no data.
    pub(crate) backing: Option<Backing>,
    pub(crate) sectors: u64,
    pub(crate) read_only: bool,
    sync_failed: AtomicBool,
}

pub(crate) struct Backing {
    file: Arc<File>,
    direct: bool,
    /// On tmpfs, io_uring gives each request to a helper thread, at half the speed of a plain call.
    pub(crate) in_memory: bool,
}

impl Store {
    /// With no wish about `direct`, the page cache is bypassed wherever the store reports that it
    /// can do direct I/O on single sectors.
    pub fn open(path: &Path, direct: Option<bool>, read_only: bool) -> Result<Self, OpenError> {
        let (backing, len) = Backing::open(path, direct, read_only)
            .map_err(|cause| OpenError { path: path.to_owned(), cause })?;
        Ok(Self { backing: Some(backing), ..Self::null(len, read_only) })
    }

    pub fn null(len: u64, read_only: bool) -> Self {
        Self {
            backing: None,
            sectors: len / SECTOR_LEN as u64,
            read_only,
            sync_failed: AtomicBool::new(false),
        }
    }

    /// Makes every completed write durable, on the calling thread.
    pub fn sync(&self) -> io::Result<()> {
        match &self.backing {
            Some(backing) if !self.read_only => self.vet_sync(backing.file.sync_data()),
            _ => Ok(()),
        }
    }

    /// The kernel reports lost writes once and then forgets them, so no later sync proves anything.
    pub(crate) fn vet_sync(&self, outcome: io::Result<()>) -> io::Result<()> {
        if self.sync_failed.fetch_or(outcome.is_err(), SeqCst) {
            return Err(io::Error::other("an earlier flush failed"));
        }
        outcome
    }
}

impl Backing {
    pub(crate) fn new_transfer(&self, tag: usize) -> Box<Transfer> {
        Transfer::new(Arc::clone(&self.file), self.direct, tag)
    }

    fn open(path: &Path, direct: Option<bool>, read_only: bool) -> Result<(Self, u64), Cause> {
        // Checked first, because opening a FIFO would wait for its other end.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Cause::WrongType);
        }
        let mut file = File::options().read(true).write(!read_only).open(path)?;
        let len = file.seek(SeekFrom::End(0))?;
        if len < SECTOR_LEN as u64 {
            return Err(Cause::TooSmall);
        }
        // A device node reports the file system of /dev, which is tmpfs.
        let in_memory = kind.is_file()
            && rustix::fs::fstatfs(&file).map_err(io::Error::from)?.f_type == libc::TMPFS_MAGIC;
        let direct = match (direct, direct_alignment(&file)?) {
            // tmpfs has no cache to bypass.
            _ if in_memory => false,
            (Some(true), Some(block)) if block as usize > SECTOR_LEN => {
                return Err(Cause::CoarseBlocks(block));
            }
            (Some(wish), _) => wish,
            (None, block) => block.is_some_and(|block| block as usize <= SECTOR_LEN),
        };
        if direct {
            rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).map_err(|_| Cause::NoDirect)?;
        }
        Ok((Self { file: Arc::new(file), direct, in_memory }, len))
    }
}

/// The alignment that direct I/O on `file` needs, if its file system tells.
fn direct_alignment(file: &File) -> io::Result<Option<u32>> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)?;
    Ok(Some(status.stx_dio_offset_align.max(status.stx_dio_mem_align))
        .filter(|&alignment| alignment != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flush_succeeds_after_one_has_failed() {
        let store = Store::null(4096, false);
        assert!(store.vet_sync(Ok(())).is_ok());
        assert!(store.vet_sync(Err(io::ErrorKind::StorageFull.into())).is_err());
        assert!(store.vet_sync(Ok(())).is_err());
    }
}
