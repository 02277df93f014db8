//! A port's rate limits in one direction.

use std::num::NonZeroU64;
use std::time::Instant;

use gangway_poll::RateLimit;

use crate::frame::Frame;

/// Per second.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub bits: Option<NonZeroU64>,
    /// A large frame counts as the segments that it stands for.
    pub frames: Option<NonZeroU64>,
}

pub(crate) struct Limits {
    bits: Option<RateLimit>,
    frames: Option<RateLimit>,
}

impl Limits {
    /// `None` if there is nothing to enforce.
    pub(crate) fn new(rates: Rates) -> Option<Self> {
        let [bits, frames] =
            [rates.bits, rates.frames].map(|rate| Some(RateLimit::new(rate?, Instant::now())));
        (bits.is_some() || frames.is_some()).then_some(Self { bits, frames })
    }

    pub(crate) fn charge(&self, frame: &Frame<'_>, now: Instant) {
        for (limit, units) in [(&self.bits, 8 * frame.len), (&self.frames, frame.segments())] {
            limit.iter().for_each(|limit| limit.charge(units as u64, now));
        }
    }

    /// When the next frame may pass, if that is not yet.
    pub(crate) fn closed_until(&self, now: Instant) -> Option<Instant> {
        let openings = self.bits.iter().chain(&self.frames).map(RateLimit::opens_at);
        openings.max().filter(|&opening| opening > now)
    }
}
