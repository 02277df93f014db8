//! One shared mapping of a file that the VMM sent.

use std::fs::File;
use std::io;

use rustix::mm::{Advice, madvise};
use vm_memory::{FileOffset, MmapRegion};

use crate::truncation::Guard;
use crate::{MemoryError, RegionLayout};

/// Nothing here locks or prefaults: the VMM punches holes in the file when pages turn private.
pub(crate) struct Mapping {
    // Declared first, so that the range is withdrawn before it is unmapped.
    guard: Guard,
    pages: MmapRegion,
    /// How far the region starts past the page boundary that `pages` starts on.
    lead: usize,
}

impl Mapping {
    /// The caller has checked that the ranges in `region` do not wrap.
    pub(crate) fn new(file: File, region: RegionLayout) -> Result<Self, MemoryError> {
        let metadata = file.metadata()?;
        let file_len = metadata.len();
        if metadata.is_file() && region.file_offset + region.size > file_len {
            return Err(MemoryError::PastEndOfFile { region, file_len });
        }

        let page = page_size(&file)?;
        let lead = region.file_offset % page;
        let len = (lead + region.size).next_multiple_of(page) as usize;
        let start = FileOffset::new(file, region.file_offset - lead);
        let pages = MmapRegion::from_file(start, len).map_err(io::Error::other)?;
        // SAFETY: the range was just mapped, and this advice leaves its contents alone.
        unsafe { madvise(pages.as_ptr().cast(), len, Advice::LinuxDontDump) }
            .map_err(io::Error::from)?;
        // SAFETY: the range is reached only through raw pointers, and outlives the guard.
        let guard = unsafe { Guard::new(pages.as_ptr(), len) }?;
        Ok(Self { guard, pages, lead: lead as usize })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.pages.as_ptr().wrapping_add(self.lead)
    }

    pub(crate) fn was_truncated(&self) -> bool {
        self.guard.has_tripped()
    }
}

/// hugetlbfs maps and unmaps only whole huge pages.
fn page_size(file: &File) -> io::Result<u64> {
    let filesystem = rustix::fs::fstatfs(file)?;
    Ok(match filesystem.f_type {
        libc::HUGETLBFS_MAGIC => filesystem.f_bsize as u64,
        _ => rustix::param::page_size() as u64,
    })
}
