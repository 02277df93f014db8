//! Places in a packed ring, and the flags that tell its laps apart.

use virtio_bindings::virtio_ring::{VRING_PACKED_DESC_F_AVAIL, VRING_PACKED_DESC_F_USED};

const AVAILABLE: u32 = 1 << VRING_PACKED_DESC_F_AVAIL;
const USED: u32 = 1 << VRING_PACKED_DESC_F_USED;
pub(super) const LAP_FLAGS: u32 = AVAILABLE | USED;
const WRAP_BIT: u16 = 1 << 15;

/// A slot of the ring, and the flags that mark it as available in the lap in which it is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) slot: u32,
    pub(super) lap: u32,
}

impl Position {
    pub(super) const START: Self = Self { slot: 0, lap: AVAILABLE };

    pub(super) fn decode(bits: u16) -> Self {
        let lap = if bits & WRAP_BIT != 0 { AVAILABLE } else { USED };
        Self { slot: (bits & !WRAP_BIT).into(), lap }
    }

    pub(super) fn encode(self) -> u16 {
        self.slot as u16 | if self.lap == AVAILABLE { WRAP_BIT } else { 0 }
    }

    /// The position at which either side wrote `flags` into `slot`.
    pub(super) fn of_flags(slot: u32, flags: u16) -> Self {
        Self { slot, lap: if u32::from(flags) & AVAILABLE != 0 { AVAILABLE } else { USED } }
    }

    /// The flags that mark this position as used.
    #[inline]
    pub(super) fn used_flags(self) -> u32 {
        self.lap ^ USED
    }

    /// `count` is at most `size`, here and in `minus`.
    #[inline]
    pub(super) fn plus(self, count: u32, size: u32) -> Self {
        match (self.slot + count).checked_sub(size) {
            Some(slot) => Self { slot, lap: self.lap ^ LAP_FLAGS },
            None => Self { slot: self.slot + count, ..self },
        }
    }

    #[inline]
    pub(super) fn minus(self, count: u32, size: u32) -> Self {
        Self { lap: self.lap ^ LAP_FLAGS, ..self }.plus(size - count, size)
    }

    /// How many entries lie between `earlier` and this, within two laps.
    #[inline]
    pub(super) fn since(self, earlier: Self, size: u32) -> u32 {
        let laps = if self.lap == earlier.lap { 0 } else { size };
        // Negative if the two are nearly two laps apart.
        let distance = (laps + self.slot).wrapping_sub(earlier.slot);
        distance.min(distance.wrapping_add(2 * size))
    }
}
