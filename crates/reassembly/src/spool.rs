//! A bounded queue of copies of frames.

use std::collections::VecDeque;
use std::ops::Range;

use crate::FrameSource;

const MAX_BYTES: usize = 1 << 20;

pub struct Spooled<T> {
    pub note: T,
    /// Where the frame lies in the spool's bytes.
    pub range: Range<usize>,
}

/// Holds up to 1 MiB of frames, each with a note. It allocates only when it is made.
pub struct Spool<T> {
    /// A ring in which no frame wraps. Its pages cost nothing until they are first used.
    pub(crate) bytes: Box<[u8]>,
    pub(crate) frames: VecDeque<Spooled<T>>,
    max_frames: usize,
}

impl<T> Spool<T> {
    pub fn new(max_frames: usize) -> Self {
        let frames = VecDeque::with_capacity(max_frames);
        Self { bytes: vec![0; MAX_BYTES].into(), frames, max_frames }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.frames.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Where the newest frame ends. That is the size of all, if none has left since it was empty.
    #[inline]
    pub fn end(&self) -> usize {
        self.frames.back().map_or(0, |newest| newest.range.end)
    }

    /// `None` if there is no room.
    #[inline]
    pub fn push<F: FrameSource + ?Sized>(&mut self, note: T, frame: &F) -> Option<()> {
        let start = self.find_room(frame.total_len())?;
        let range = start..start + frame.total_len();
        frame.copy_out(&mut self.bytes[range.clone()]);
        self.frames.push_back(Spooled { note, range });
        Some(())
    }

    #[inline]
    pub(crate) fn find_room(&self, len: usize) -> Option<usize> {
        let (Some(oldest), Some(newest)) = (self.frames.front(), self.frames.back()) else {
            return (len <= MAX_BYTES).then_some(0);
        };
        let (oldest, newest) = (&oldest.range, &newest.range);
        if self.frames.len() == self.max_frames {
            None
        } else if newest.start < oldest.start {
            (newest.end + len <= oldest.start).then_some(newest.end)
        } else if newest.end + len <= MAX_BYTES {
            Some(newest.end)
        } else {
            (len <= oldest.start).then_some(0)
        }
    }

    #[inline]
    pub fn front(&self) -> Option<(&T, &[u8])> {
        self.frames.front().map(|frame| (&frame.note, &self.bytes[frame.range.clone()]))
    }

    #[inline]
    pub fn pop(&mut self) {
        self.frames.pop_front();
        if self.frames.is_empty() {
            // This moves back to the first slots, which are still in the cache.
            self.frames.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_many_laps_of_a_full_spool() {
        let mut spool = Spool::new(1024);
        let mut expected = VecDeque::new();
        for number in 0..5000usize {
            let bytes = vec![number as u8; 14 + number * 7919 % 65000];
            while spool.push((), &bytes[..]).is_none() {
                let held: usize = expected.iter().map(Vec::len).sum();
                assert!(
                    held > MAX_BYTES - 3 * 65536,
                    "refused a frame with only {held} bytes held"
                );
                assert_eq!(spool.front().unwrap().1, expected.pop_front().unwrap());
                spool.pop();
            }
            expected.push_back(bytes);
        }
    }
}
