//! Where a coalescer's frames go.

use std::ops::Range;
use std::time::Instant;

use gangway_packet::Offload;

use crate::frame::{FrameSource, Pieces};

/// What became of one or more held segments.
#[derive(Clone, Copy)]
pub struct Merged {
    pub offload: Offload,
    /// How many segments went into the frame.
    pub segments: u16,
    /// When the first came.
    pub since: Instant,
}

/// A receiver's buffers. The coalescer decides what is merged, and the sink holds the bytes.
///
/// One frame at a time can be *open*: it grows in the receiver's next buffers, and nothing else is
/// delivered until it is closed.
pub trait Sink {
    type Frame<'a>: FrameSource + ?Sized;

    /// Takes a frame that was held in the coalescer's own memory. `head` has all its headers.
    fn deliver(&mut self, merged: Merged, head: &[u8], tail: Pieces<'_>);

    /// Begins an open frame. If its first `append` is of no use, it is never closed.
    fn open(&mut self);

    /// Copies the `payload` of a segment to the offset `at` of the open frame. Returns the sum of the
    /// very bytes that it wrote if `needs_sum`, and otherwise zero. `None` if the receiver has no room
    /// at the moment.
    fn append(
        &mut self,
        at: usize,
        segment: &Self::Frame<'_>,
        payload: Range<usize>,
        needs_sum: bool,
    ) -> Option<u16>;

    /// Puts `headers` in front of the open frame's payload, and delivers its first `len` bytes.
    fn close(&mut self, merged: Merged, headers: &[u8], len: usize);

    /// Whether the receiver is still busy with earlier frames, and would not look at another yet.
    fn is_behind(&self) -> bool;
}
