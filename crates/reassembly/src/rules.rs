//! How much a receiver wants merged.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub enabled: bool,
    /// The most segments in a frame.
    pub max_segments: u16,
    /// How long the first segment of a frame waits for the others.
    pub hold: Duration,
    /// No hold is longer. Where this is above `hold`, a stream's hold follows its pace.
    pub longest_hold: Duration,
}

impl Rules {
    pub const MIN_SEGMENTS: u16 = 2;
    pub const MAX_SEGMENTS: u16 = 64;
    pub const MAX_HOLD: Duration = Duration::from_secs(1);
    /// The longest that a stream is held for a guest that is ready for it.
    pub const STREAM_HOLD: Duration = Duration::from_millis(1);

    /// With this hold for every frame, and no longer one.
    #[must_use]
    pub fn with_fixed_hold(self, hold: Duration) -> Self {
        Self { hold, longest_hold: hold, ..self }
    }

    pub fn is_within(self, limits: Self) -> bool {
        (limits.enabled || !self.enabled)
            && (Self::MIN_SEGMENTS..=limits.max_segments).contains(&self.max_segments)
            && self.hold <= limits.hold
            && self.longest_hold <= limits.longest_hold
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            enabled: true,
            max_segments: Self::MAX_SEGMENTS,
            hold: Duration::from_micros(50),
            // A guest that is behind for longer had better see its data than stall its sender.
            longest_hold: 4 * Self::STREAM_HOLD,
        }
    }
}
