//! Writes frames to a queue of a TAP.

use std::fs::File;
use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use gangway_packet::Capabilities;
use gangway_reassembly::FrameSource;
use rustix::io::{Errno, write, writev};

use super::finish::Finisher;
use crate::counters::Tally;
use crate::frame::{Frame, MAX_FRAME_LEN, Tail};
use crate::header::{self, HEADER_LEN};

/// Up to this length, copying a frame together costs less than having the kernel gather it.
const MAX_COPIED_LEN: usize = 2048;
/// Such frames are gathered until they take up this much, and then written. Code runs much faster in
/// such a stretch than between two system calls.
const STRETCH_LEN: usize = 24 << 10;
const CACHE_LINE: usize = 64;

pub(crate) struct TapWriter {
    pub(crate) capabilities: Capabilities,
    finisher: Finisher,
    stretch: Stretch,
}

impl TapWriter {
    pub(crate) fn new(file: Arc<File>, capabilities: Capabilities) -> Self {
        // A frame may have gained a tag.
        let buffer = vec![0; HEADER_LEN + MAX_FRAME_LEN + 4].into();
        let stretch = Stretch { file, buffer, waiting: Vec::new() };
        Self { capabilities, finisher: Finisher::default(), stretch }
    }

    /// A small frame may wait for the next `flush`.
    pub(crate) fn send(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        if self.capabilities.cover(&frame.offload) {
            self.stretch.add(frame, tally);
        } else {
            self.finisher.finish(frame, tally, |frame, tally| self.stretch.add(frame, tally));
        }
    }

    pub(crate) fn flush(&mut self, tally: &mut Tally) {
        self.stretch.flush(tally);
    }
}

struct Stretch {
    file: Arc<File>,
    buffer: Box<[u8]>,
    /// The frames in the buffer, each with its virtio header.
    waiting: Vec<Range<usize>>,
}

impl Stretch {
    #[inline(always)]
    fn add(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        if frame.len > MAX_COPIED_LEN {
            self.flush(tally);
            return count(write_large(&self.file, &mut self.buffer, frame), frame.len, tally);
        }
        let (base, free) =
            (self.buffer.as_ptr().addr(), self.waiting.last().map_or(0, |it| it.end));
        let start = (base + free + HEADER_LEN).next_multiple_of(CACHE_LINE) - base;
        let place = start - HEADER_LEN..start + frame.len;
        self.buffer[place.start..start].copy_from_slice(&header::encode(&frame.offload, 0));
        frame.copy_out(&mut self.buffer[start..place.end]);
        self.waiting.push(place);
        if start >= STRETCH_LEN {
            self.flush(tally);
        }
    }

    fn flush(&mut self, tally: &mut Tally) {
        for place in self.waiting.drain(..) {
            let len = place.len() - HEADER_LEN;
            count(write(&self.file, &self.buffer[place]), len, tally);
        }
    }
}

#[inline(always)]
fn count(outcome: Result<usize, Errno>, frame_len: usize, tally: &mut Tally) {
    match outcome {
        Ok(_) => tally.count_delivery(frame_len),
        Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => tally.rx_dropped_full += 1,
        Err(Errno::IO | Errno::BADFD) => tally.rx_dropped_offline += 1,
        Err(_) => tally.rx_dropped_unfit += 1,
    }
}

/// `joined` is room to join the frame's virtio header to its head, or to all of it.
fn write_large(file: &File, joined: &mut [u8], frame: &Frame<'_>) -> Result<usize, Errno> {
    let header = header::encode(&frame.offload, 0);
    joined[..HEADER_LEN].copy_from_slice(&header);
    match frame.tail {
        Tail::None => return writev(file, &[&header, frame.head].map(IoSlice::new)),
        Tail::Guest(tail) => {
            let prefix = &mut joined[..HEADER_LEN + frame.head.len()];
            prefix[HEADER_LEN..].copy_from_slice(frame.head);
            if let Some(sent) = tail.send_after(prefix, file.as_fd()) {
                return sent.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL));
            }
        }
        Tail::Private(_) | Tail::InPlace(_) => {}
    }
    let whole = &mut joined[..HEADER_LEN + frame.len];
    frame.copy_out(&mut whole[HEADER_LEN..]);
    write(file, whole)
}
