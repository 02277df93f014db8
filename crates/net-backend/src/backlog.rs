//! Frames that wait for a receiver to post buffers. They are copies, so that no sender waits too.

use std::collections::VecDeque;
use std::ops::Range;

use gangway_reassembly::{FrameSource, Offload};

use crate::frame::Frame;

const MAX_BYTES: usize = 1 << 20;
const MAX_FRAMES: usize = 1024;

pub(crate) struct Backlog {
    /// A ring in which no frame wraps. Its pages cost nothing until they are first used.
    bytes: Box<[u8]>,
    frames: VecDeque<(Offload, Range<usize>)>,
}

impl Backlog {
    pub(crate) fn new() -> Self {
        Self { bytes: vec![0; MAX_BYTES].into(), frames: VecDeque::with_capacity(MAX_FRAMES) }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.frames.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Returns whether there was room.
    pub(crate) fn push(&mut self, frame: &Frame<'_>) -> bool {
        let len = frame.total_len();
        let Some(start) = self.find_room(len) else { return false };
        frame.copy_out(0, &mut self.bytes[start..start + len]);
        self.frames.push_back((frame.offload, start..start + len));
        true
    }

    fn find_room(&self, len: usize) -> Option<usize> {
        let (Some((_, oldest)), Some((_, newest))) = (self.frames.front(), self.frames.back())
        else {
            return Some(0);
        };
        if self.frames.len() == MAX_FRAMES {
            None
        } else if newest.start < oldest.start {
            (newest.end + len <= oldest.start).then_some(newest.end)
        } else if newest.end + len <= MAX_BYTES {
            Some(newest.end)
        } else {
            (len <= oldest.start).then_some(0)
        }
    }

    pub(crate) fn front(&self) -> Option<Frame<'_>> {
        let (offload, range) = self.frames.front()?;
        Some(Frame::private(*offload, &self.bytes[range.clone()]))
    }

    pub(crate) fn pop(&mut self) {
        self.frames.pop_front();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_many_laps_of_a_full_backlog() {
        let mut backlog = Backlog::new();
        let mut expected = VecDeque::new();
        for number in 0..5000usize {
            let bytes = vec![number as u8; 14 + number * 7919 % 65000];
            while !backlog.push(&Frame::private(Offload::default(), &bytes)) {
                let held: usize = expected.iter().map(Vec::len).sum();
                assert!(
                    held > MAX_BYTES - 3 * 65536,
                    "refused a frame with only {held} bytes held"
                );
                assert_eq!(backlog.front().unwrap().head, expected.pop_front().unwrap());
                backlog.pop();
            }
            expected.push_back(bytes);
        }
    }
}
