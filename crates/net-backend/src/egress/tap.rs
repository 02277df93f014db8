//! Writes frames to a queue of a TAP.

use std::fs::File;
use std::io::IoSlice;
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

pub(crate) struct TapWriter {
    file: Arc<File>,
    pub(crate) capabilities: Capabilities,
    finisher: Finisher,
    /// Joins a frame's virtio header to its head, or to all of it.
    joined: Box<[u8]>,
}

impl TapWriter {
    pub(crate) fn new(file: Arc<File>, capabilities: Capabilities) -> Self {
        // A frame may have gained a tag.
        let joined = vec![0; HEADER_LEN + MAX_FRAME_LEN + 4].into();
        Self { file, capabilities, finisher: Finisher::default(), joined }
    }

    pub(crate) fn send(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        let mut send = |frame: &Frame<'_>, tally: &mut Tally| match write_frame(
            &self.file,
            &mut self.joined,
            frame,
        ) {
            Ok(_) => tally.count_delivery(frame.len),
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => tally.rx_dropped_full += 1,
            Err(Errno::IO | Errno::BADFD) => tally.rx_dropped_offline += 1,
            Err(_) => tally.rx_dropped_unfit += 1,
        };
        if self.capabilities.cover(&frame.offload) {
            send(frame, tally);
        } else {
            self.finisher.finish(frame, tally, send);
        }
    }
}

#[inline(always)]
fn write_frame(file: &File, joined: &mut [u8], frame: &Frame<'_>) -> Result<usize, Errno> {
    let header = header::encode(&frame.offload, 0);
    joined[..HEADER_LEN].copy_from_slice(&header);
    match frame.tail {
        _ if frame.len <= MAX_COPIED_LEN => {}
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
