//! How much a receiver wants merged.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub enabled: bool,
    /// The most segments in a frame.
    pub max_segments: u16,
    /// How long the first segment of a frame waits for the others.
    pub hold: Duration,
}

impl Rules {
    pub const MIN_SEGMENTS: u16 = 2;
    pub const MAX_SEGMENTS: u16 = 64;
    pub const MAX_HOLD: Duration = Duration::from_secs(1);

    pub fn is_within(self, limits: Self) -> bool {
        (limits.enabled || !self.enabled)
            && (Self::MIN_SEGMENTS..=limits.max_segments).contains(&self.max_segments)
            && self.hold <= limits.hold
    }

    /// As in a rule frame. The hold time is cut to whole microseconds.
    #[inline]
    pub fn to_bytes(self) -> [u8; 8] {
        let micros = u32::try_from(self.hold.as_micros()).unwrap_or(u32::MAX);
        let word = u64::from(self.enabled) << 56 | u64::from(self.max_segments) << 32;
        (word | u64::from(micros)).to_be_bytes()
    }

    #[inline]
    pub fn from_bytes(bytes: [u8; 8]) -> Self {
        let word = u64::from_be_bytes(bytes);
        Self {
            enabled: bytes[0] != 0,
            max_segments: (word >> 32) as u16,
            hold: Duration::from_micros((word as u32).into()),
        }
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self { enabled: true, max_segments: Self::MAX_SEGMENTS, hold: Duration::from_micros(50) }
    }
}
