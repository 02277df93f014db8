//! Memory that the device can see.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::{VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryRegion, GuestRegionMmap, MemoryRegionAddress,
};

use crate::{Error, Result, RingParts};

const CACHE_LINE: u64 = 64;

/// A range of addresses, as the device knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
}

impl Buffer {
    /// The first `len` bytes, or all if there are fewer, and the rest.
    pub fn split_at(self, len: u32) -> (Self, Self) {
        let len = len.min(self.len);
        (Self { len, ..self }, Self { address: self.address + u64::from(len), len: self.len - len })
    }
}

/// One region, backed by a memfd. Clones are the same memory.
#[derive(Clone)]
pub struct SharedMemory(Arc<Region>);

struct Region {
    mapping: GuestRegionMmap,
    file: Arc<File>,
    allocated: AtomicU64,
}

impl SharedMemory {
    /// Makes `len` bytes that the device will know by the addresses from `start` on.
    pub fn new(start: u64, len: usize) -> Result<Self> {
        let file = Arc::new(File::from(
            memfd_create("gangway-pmd", MemfdFlags::CLOEXEC).map_err(io::Error::from)?,
        ));
        file.set_len(len as u64)?;
        let backing = FileOffset::from_arc(Arc::clone(&file), 0);
        let mapping = GuestRegionMmap::from_range(GuestAddress(start), len, Some(backing))
            .map_err(io::Error::other)?;
        Ok(Self(Arc::new(Region { mapping, file, allocated: AtomicU64::new(0) })))
    }

    /// Takes zeroed bytes that start on a cache line. They are never given back.
    pub fn allocate(&self, len: u32) -> Result<Buffer> {
        let Region { mapping, allocated, .. } = &*self.0;
        let grow = |offset: u64| {
            Some(offset + u64::from(len).next_multiple_of(CACHE_LINE))
                .filter(|&end| end <= mapping.len())
        };
        let offset = allocated
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow)
            .map_err(|_| Error::OutOfMemory(len))?;
        Ok(Buffer { address: mapping.start_addr().0 + offset, len })
    }

    pub fn read(&self, address: u64, private: &mut [u8]) -> Result<()> {
        Ok(self.0.mapping.read_slice(private, self.offset(address))?)
    }

    pub fn write(&self, address: u64, private: &[u8]) -> Result<()> {
        Ok(self.0.mapping.write_slice(private, self.offset(address))?)
    }

    /// Reads a ring's index or flags, before anything that follows.
    pub fn load(&self, address: u64) -> Result<u16> {
        Ok(u16::from_le(self.0.mapping.load(self.offset(address), Ordering::Acquire)?))
    }

    /// Writes a ring's index or flags, after everything that came before.
    pub fn store(&self, address: u64, value: u16) -> Result<()> {
        Ok(self.0.mapping.store(value.to_le(), self.offset(address), Ordering::Release)?)
    }

    pub fn file(&self) -> &File {
        &self.0.file
    }

    /// The region, as vhost-user describes it.
    pub fn describe(&self) -> Result<VhostUserMemoryRegionInfo> {
        Ok(VhostUserMemoryRegionInfo::from_guest_region(&self.0.mapping)?)
    }

    /// A ring in this memory, as vhost-user describes it.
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

    /// Where a device address is mapped in this process.
    pub fn local_address(&self, address: u64) -> u64 {
        (self.0.mapping.as_ptr() as u64).wrapping_add(self.offset(address).0)
    }

    fn offset(&self, address: u64) -> MemoryRegionAddress {
        MemoryRegionAddress(address.wrapping_sub(self.0.mapping.start_addr().0))
    }
}
