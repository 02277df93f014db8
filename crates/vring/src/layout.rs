//! What the VMM and the driver have settled about a ring.

use crate::descriptor::DESCRIPTOR_LEN;
use crate::{GuestMemory, RingError};

pub const MAX_RING_SIZE: u16 = 32768;

/// The negotiated features that change how a ring works.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingFeatures {
    pub indirect: bool,
    pub event_index: bool,
    pub packed: bool,
    /// The device completes chains in the order in which it got them.
    pub in_order: bool,
}

impl RingFeatures {
    pub fn check_size(self, size: u32) -> Result<u16, RingError> {
        match u16::try_from(size) {
            Ok(size @ 1..=MAX_RING_SIZE) if self.packed || size.is_power_of_two() => Ok(size),
            _ => Err(RingError::BadSize(size)),
        }
    }
}

/// A ring's size, and its three parts as addresses in the VMM. In a packed ring, `available` and
/// `used` hold the driver's and the device's wishes for notifications.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingLayout {
    pub size: u32,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

impl RingLayout {
    /// The bytes in each of the three parts. The size must have been checked.
    pub(crate) fn part_lens(self, packed: bool) -> [u32; 3] {
        let table = DESCRIPTOR_LEN * self.size;
        if packed { [table, 4, 4] } else { [table, 6 + 2 * self.size, 6 + 8 * self.size] }
    }
}

/// Finds one part of a ring, as an array of `T`.
pub(crate) fn resolve_part<T>(
    memory: &GuestMemory,
    address: u64,
    len: u32,
    alignment: usize,
) -> Result<*const T, RingError> {
    match memory.resolve_vmm(address, len.into()) {
        Some(host) if host.addr() % alignment == 0 => Ok(host.cast_const().cast()),
        Some(_) => Err(RingError::Misaligned(address)),
        None => Err(RingError::RingOutsideMemory(address)),
    }
}
