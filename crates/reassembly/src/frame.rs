//! Frames whose bytes are not all in one place.

use std::ops::Range;

/// A frame whose headers are in private memory, while the rest may be elsewhere.
pub trait FrameSource {
    /// The start of the frame. A segment whose headers run past this is not merged.
    fn head(&self) -> &[u8];

    fn total_len(&self) -> usize;

    /// Fills `out`, which is as long as the frame.
    fn copy_out(&self, out: &mut [u8]);
}

impl FrameSource for [u8] {
    fn head(&self) -> &[u8] {
        self
    }

    fn total_len(&self) -> usize {
        self.len()
    }

    fn copy_out(&self, out: &mut [u8]) {
        out.copy_from_slice(self);
    }
}

/// Parts of one buffer, which count as a single run of bytes.
#[derive(Clone, Copy, Default)]
pub struct Pieces<'a> {
    pub buffer: &'a [u8],
    pub ranges: &'a [Range<usize>],
}

impl<'a> Pieces<'a> {
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        self.ranges.iter().map(|range| &self.buffer[range.clone()])
    }

    #[inline]
    pub fn total_len(self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }
}
