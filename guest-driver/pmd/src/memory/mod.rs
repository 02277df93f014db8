//! Memory that the device can see.

mod area;
mod buffer;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};

pub(crate) use area::{Area, CACHE_LINE};
pub use buffer::Buffer;
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::{VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{FileOffset, MmapRegion};

use crate::{Error, Result};

/// The kernel's pool comes in pieces of this length, so no buffer may be longer.
pub(crate) const PIECE_LEN: usize = 32 << 10;

/// A ring's size, and the device addresses of its three parts.
#[derive(Clone, Copy, Debug)]
pub struct RingParts {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// One mapping, in equal pieces that need not be neighbours to the device. Clones are the same memory.
#[derive(Clone)]
pub struct SharedMemory(Arc<Region>);

struct Region {
    mapping: Arc<MmapRegion>,
    /// The device's address for each piece.
    addresses: Vec<u64>,
    piece_len: usize,
    allocated: AtomicUsize,
}

impl SharedMemory {
    /// Makes a memfd of `len` bytes, which the device will know by the addresses from `start` on.
    pub fn new(start: u64, len: usize) -> Result<Self> {
        let memfd = memfd_create("gangway-pmd", MemfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let file = File::from(memfd);
        file.set_len(len as u64)?;
        let mapping = MmapRegion::from_file(FileOffset::new(file, 0), len);
        Ok(Self::of(mapping.map_err(io::Error::other)?, vec![start]))
    }

    pub(crate) fn of(mapping: MmapRegion, addresses: Vec<u64>) -> Self {
        let (piece_len, allocated) = (mapping.size() / addresses.len(), AtomicUsize::new(0));
        Self(Arc::new(Region { mapping: mapping.into(), addresses, piece_len, allocated }))
    }

    /// Takes zeroed bytes that start on a cache line. They are never given back.
    pub fn allocate(&self, len: u32) -> Result<Buffer> {
        self.take(len as usize).map(|area| area.buffer())
    }

    pub(crate) fn take(&self, len: usize) -> Result<Area> {
        let Region { mapping, addresses, piece_len, allocated } = &*self.0;
        let start_after = |end: usize| match end % piece_len + len > *piece_len {
            true => end.next_multiple_of(*piece_len),
            false => end,
        };
        let grow = |end: usize| {
            Some(start_after(end) + len.next_multiple_of(CACHE_LINE))
                .filter(|&new_end| len <= *piece_len && new_end <= mapping.size())
        };
        let start = allocated
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow)
            .map(start_after)
            .map_err(|_| Error::Invalid("shared memory is used up"))?;
        let address = addresses[start / piece_len] + (start % piece_len) as u64;
        Ok(Area::new(mapping, start, Buffer { address, len: len as u32 }))
    }

    pub(crate) fn find(&self, address: u64, len: usize) -> Result<Area> {
        let Region { mapping, addresses, piece_len, .. } = &*self.0;
        let offset = addresses.iter().enumerate().find_map(|(piece, start)| {
            let within = address.checked_sub(*start)? as usize;
            (within <= piece_len.checked_sub(len)?).then(|| piece * piece_len + within)
        });
        let offset = offset.ok_or(Error::Invalid("that is outside shared memory"))?;
        Ok(Area::new(mapping, offset, Buffer { address, len: len as u32 }))
    }

    pub fn read(&self, address: u64, private: &mut [u8]) -> Result<()> {
        self.find(address, private.len()).map(|area| area.read(0, private))
    }

    pub fn write(&self, address: u64, private: &[u8]) -> Result<()> {
        self.find(address, private.len()).map(|area| area.write(0, private))
    }

    /// Reads a ring's index or flags, before anything that follows.
    pub fn load(&self, address: u64) -> Result<u16> {
        Ok(u16::from_le(self.find(address, 2)?.words::<AtomicU16>()[0].load(Ordering::Acquire)))
    }

    /// Writes a ring's index or flags, after everything that came before.
    pub fn store(&self, address: u64, value: u16) -> Result<()> {
        self.find(address, 2)?.words::<AtomicU16>()[0].store(value.to_le(), Ordering::Release);
        Ok(())
    }

    pub fn file(&self) -> &File {
        self.0.mapping.file_offset().expect("the mapping is of a file").file()
    }

    /// A memfd's region, as vhost-user describes it.
    pub fn describe(&self) -> VhostUserMemoryRegionInfo {
        VhostUserMemoryRegionInfo {
            guest_phys_addr: self.0.addresses[0],
            memory_size: self.0.piece_len as u64,
            userspace_addr: self.0.mapping.as_ptr() as u64,
            mmap_offset: 0,
            mmap_handle: std::os::fd::AsRawFd::as_raw_fd(self.file()),
        }
    }

    /// A ring in a memfd, as vhost-user describes it.
    pub fn describe_ring(&self, parts: RingParts) -> VringConfigData {
        VringConfigData {
            queue_max_size: parts.size,
            queue_size: parts.size,
            desc_table_addr: self.local_address(parts.descriptors),
            avail_ring_addr: self.local_address(parts.available),
            used_ring_addr: self.local_address(parts.used),
            ..VringConfigData::default()
        }
    }

    /// Where a device address in a memfd is mapped in this process.
    pub fn local_address(&self, address: u64) -> u64 {
        (self.0.mapping.as_ptr() as u64).wrapping_add(address.wrapping_sub(self.0.addresses[0]))
    }
}
