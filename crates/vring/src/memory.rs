//! The table of memory regions that a VMM shares with us.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use crate::mapping::{FileId, Mapping};
use crate::{MemoryError, RegionLayout, truncation};

/// The most regions that one table holds.
pub const MAX_REGIONS: usize = 256;
/// A sparse file costs a VMM nothing, but all tenants share our address space.
const MAX_TOTAL_SIZE: u64 = 4 << 40;

#[derive(Clone)]
struct Region {
    layout: RegionLayout,
    mapping: Arc<Mapping>,
}

impl Region {
    fn span(&self, start: u64) -> Span {
        Span { start, size: self.layout.size, host: self.mapping.start() }
    }
}

/// A range of addresses and the place where it is mapped.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: u64,
    size: u64,
    host: *mut u8,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { start: 0, size: 0, host: std::ptr::null_mut() };

    /// Where `address` is mapped, if it and the `len` bytes from there are all in this span.
    #[inline]
    pub(crate) fn resolve(&self, address: u64, len: u64) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.start);
        (offset < self.size && len <= self.size - offset)
            .then(|| self.host.wrapping_add(offset as usize))
    }

    pub(crate) fn end(&self) -> u64 {
        self.start + self.size
    }
}

/// A memory table. Clones share their mappings, so a change never pulls memory from under I/O.
#[derive(Clone, Default)]
pub struct GuestMemory {
    /// Sorted by guest address, with no overlaps.
    regions: Vec<Region>,
}

impl GuestMemory {
    /// Maps a part of `file` and adds it to the table.
    pub fn add(&mut self, layout: RegionLayout, file: File) -> Result<(), MemoryError> {
        let starts = [layout.guest_address, layout.vmm_address, layout.file_offset];
        if layout.size == 0 || starts.iter().any(|start| start.checked_add(layout.size).is_none()) {
            return Err(MemoryError::BadRange(layout));
        }
        if self.regions.len() == MAX_REGIONS {
            return Err(MemoryError::TooManyRegions(MAX_REGIONS));
        }
        let mapped: u64 = self.regions.iter().map(|region| region.layout.size).sum();
        if layout.size > MAX_TOTAL_SIZE - mapped {
            return Err(MemoryError::TooLarge(MAX_TOTAL_SIZE));
        }
        if self.regions.iter().any(|region| region.layout.overlaps(&layout)) {
            return Err(MemoryError::Overlap(layout));
        }
        let mapping = Arc::new(Mapping::new(file, layout.file_offset, layout.size)?);
        let position = self.count_starting_by(layout.guest_address);
        self.regions.insert(position, Region { layout, mapping });
        Ok(())
    }

    /// Removes the region with this guest address and size.
    pub fn remove(&mut self, layout: RegionLayout) -> Result<(), MemoryError> {
        let key = |layout: &RegionLayout| (layout.guest_address, layout.size);
        let position = self.regions.iter().position(|region| key(&region.layout) == key(&layout));
        self.regions.remove(position.ok_or(MemoryError::Unknown(layout))?);
        Ok(())
    }

    /// The file behind the lowest region. It tells one VM from another for as long as both run.
    pub fn first_file(&self) -> Option<FileId> {
        self.regions.first().map(|region| region.mapping.file_id)
    }

    /// The region that holds a guest address.
    pub(crate) fn span_at(&self, address: u64) -> Option<Span> {
        let region = &self.regions[self.count_starting_by(address).checked_sub(1)?];
        let span = region.span(region.layout.guest_address);
        (address < span.end()).then_some(span)
    }

    /// Resolves a range in the VMM's address space, which is how vhost-user names rings.
    pub(crate) fn resolve_vmm(&self, address: u64, len: u64) -> Option<*mut u8> {
        self.regions
            .iter()
            .find_map(|region| region.span(region.layout.vmm_address).resolve(address, len))
    }

    /// The guest's addresses for `len` bytes that are mapped at `host`, within one region.
    pub(crate) fn guest_range(&self, host: *const u8, len: usize) -> Option<Range<u64>> {
        self.regions.iter().find_map(|Region { layout, mapping }| {
            let offset = host.addr().wrapping_sub(mapping.start().addr()) as u64;
            let start = (offset < layout.size).then(|| layout.guest_address + offset)?;
            Some(start..start + len as u64)
        })
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let layouts = self.regions.iter().map(|region| region.layout);
        layouts.map(|layout| layout.guest_address..layout.guest_address + layout.size)
    }

    #[inline]
    pub(crate) fn was_truncated(&self) -> bool {
        truncation::any_tripped()
            && self.regions.iter().any(|region| region.mapping.was_truncated())
    }

    fn count_starting_by(&self, address: u64) -> usize {
        self.regions.partition_point(|region| region.layout.guest_address <= address)
    }
}
