//! One shared mapping of a file that the VMM sent.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::mm::{Advice, madvise};
use vm_memory::{FileOffset, MmapRegion};

use crate::MemoryError;
use crate::truncation::Guard;

/// A file's device and inode.
pub type FileId = (u64, u64);

/// Nothing here locks or prefaults: the VMM punches holes in the file when pages turn private.
pub(crate) struct Mapping {
    // Declared first, so that the range is withdrawn before it is unmapped.
    guard: Guard,
    pages: MmapRegion,
    /// How far the region starts past the page boundary that `pages` starts on.
    lead: usize,
    pub(crate) file_id: FileId,
}

impl Mapping {
    /// The caller has checked that `offset + size` does not wrap.
    pub(crate) fn new(file: File, offset: u64, size: u64) -> Result<Self, MemoryError> {
        let page = page_size(&file)?;
        let metadata = file.metadata()?;
        let (end, file_len) = (offset + size, metadata.len());
        if metadata.is_file() && end > file_len {
            return Err(MemoryError::PastEndOfFile { end, file_len });
        }

        let lead = offset % page;
        let len = (lead + size).next_multiple_of(page) as usize;
        let start = FileOffset::new(file, offset - lead);
        let pages = MmapRegion::from_file(start, len).map_err(io::Error::other)?;
        // SAFETY: the range was just mapped, and this advice leaves its contents alone.
        unsafe { madvise(pages.as_ptr().cast(), len, Advice::LinuxDontDump) }
            .map_err(io::Error::from)?;
        // SAFETY: the range is reached only through raw pointers, and outlives the guard.
        let guard = unsafe { Guard::new(pages.as_ptr(), len) }?;
        Ok(Self { guard, pages, lead: lead as usize, file_id: (metadata.dev(), metadata.ino()) })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.pages.as_ptr().wrapping_add(self.lead)
    }

    pub(crate) fn was_truncated(&self) -> bool {
        self.guard.has_tripped()
    }
}

fn page_size(file: &File) -> Result<u64, MemoryError> {
    let filesystem = rustix::fs::fstatfs(file).map_err(io::Error::from)?;
    match filesystem.f_type {
        // It maps and unmaps only whole huge pages.
        libc::HUGETLBFS_MAGIC => Ok(filesystem.f_bsize as u64),
        libc::FUSE_SUPER_MAGIC => Err(MemoryError::OnFuse),
        _ => Ok(rustix::param::page_size() as u64),
    }
}
