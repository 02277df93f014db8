//! A VMM's description of a memory region.

use std::fmt;

/// Where a region lies for the guest, for the VMM, and in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionLayout {
    pub guest_address: u64,
    pub vmm_address: u64,
    pub file_offset: u64,
    pub size: u64,
}

impl RegionLayout {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.guest_address < other.guest_address + other.size
            && other.guest_address < self.guest_address + self.size
    }
}

impl fmt::Display for RegionLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}+{:#x}", self.guest_address, self.size)
    }
}
