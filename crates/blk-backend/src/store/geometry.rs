//! Finds out what kind of store an image is on, and in what units it works.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use gangway_poll::Scratch;
use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, ioctl_blkpbszget, ioctl_blksszget};

use super::error::Cause;
use crate::SECTOR_LEN;

/// What direct I/O demands. Both are powers of two.
#[derive(Clone, Copy)]
pub(crate) struct Direct {
    pub(crate) block_len: u64,
    pub(crate) memory_alignment: usize,
}

pub(crate) struct Geometry {
    pub(crate) is_device: bool,
    /// On tmpfs, io_uring gives each request to a helper thread, at half the speed of a plain call.
    pub(crate) in_memory: bool,
    /// There, io_uring continues a short transfer at the wrong offset, and reports success.
    pub(crate) on_fuse: bool,
    /// `None` if the file is open without O_DIRECT.
    pub(crate) direct: Option<Direct>,
    /// The unit of holes and discards.
    pub(crate) erase_len: u64,
    pub(crate) physical_len: u32,
}

impl Geometry {
    /// That of a proxy, which takes any request.
    pub(crate) const OF_PROXY: Self = Self {
        is_device: false,
        in_memory: false,
        on_fuse: false,
        direct: None,
        erase_len: SECTOR_LEN,
        physical_len: SECTOR_LEN as u32,
    };

    /// Switches `file` to direct I/O, if that is wished for or the default.
    pub(super) fn set_up(file: &File, is_device: bool, wish: Option<bool>) -> Result<Self, Cause> {
        // A device node reports the file system of /dev, which is tmpfs.
        let system = rustix::fs::fstatfs(file).map_err(io::Error::from)?.f_type;
        let system = (!is_device).then_some(system);
        let in_memory = system == Some(libc::TMPFS_MAGIC);
        let reported = reported_demands(file)?;
        // Before Linux 6.15, btrfs stores bad checksums if a guest changes a buffer under way.
        let by_default = system != Some(libc::BTRFS_SUPER_MAGIC);
        let direct = if !in_memory && wish.unwrap_or(by_default) {
            switch_to_direct(file, reported)?
        } else {
            None
        };
        if direct.is_none() && wish == Some(true) && !in_memory {
            return Err(Cause::NoDirect);
        }

        let sector_len = SECTOR_LEN as u32;
        let (erase_len, physical_len) = if is_device {
            let [logical, physical] = [ioctl_blksszget(file), ioctl_blkpbszget(file)];
            (logical.map_err(io::Error::from)?, physical.map_err(io::Error::from)?)
        } else {
            let len =
                |demands: Option<Direct>| demands.map_or(sector_len, |it| it.block_len as u32);
            (len(direct), len(direct.or(reported).filter(|_| !in_memory)))
        };
        let on_fuse = system == Some(libc::FUSE_SUPER_MAGIC);
        Ok(Self {
            is_device,
            in_memory,
            on_fuse,
            direct,
            erase_len: erase_len.into(),
            physical_len,
        })
    }

    /// The block size of direct I/O, if a request can be smaller than that.
    #[inline]
    pub(crate) fn coarse_block_len(&self) -> Option<u64> {
        self.direct.map(|direct| direct.block_len).filter(|&len| len > SECTOR_LEN)
    }
}

fn reported_demands(file: &File) -> io::Result<Option<Direct>> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)?;
    // Some drivers take buffers at any address, but not with a sector across two pages.
    let [block_len, memory] = [status.stx_dio_offset_align, status.stx_dio_mem_align]
        .map(|len| u64::from(len).max(SECTOR_LEN).next_power_of_two());
    let demands = Direct { block_len, memory_alignment: memory as usize };
    Ok((status.stx_dio_offset_align != 0).then_some(demands))
}

/// `None` if the store has no direct I/O that we can use.
fn switch_to_direct(file: &File, reported: Option<Direct>) -> io::Result<Option<Direct>> {
    if fcntl_setfl(file, OFlags::DIRECT).is_err() {
        return Ok(None);
    }
    let fits_scratch = |demands: &Direct| {
        demands.block_len <= Scratch::LEN as u64
            && demands.memory_alignment <= align_of::<Scratch>()
    };
    let demands = reported.or_else(|| probe_demands(file)).filter(fits_scratch);
    if demands.is_none() {
        fcntl_setfl(file, OFlags::empty())?;
    }
    Ok(demands)
}

/// For file systems that do not tell, like NFS and FUSE.
fn probe_demands(file: &File) -> Option<Direct> {
    let mut scratch = Scratch::new();
    let len =
        [512, 4096].into_iter().find(|&len| file.read_at(&mut scratch.0[..len], 0).is_ok())?;
    Some(Direct { block_len: len as u64, memory_alignment: len })
}
