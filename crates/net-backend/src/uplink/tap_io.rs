//! Moves frames to and from a queue of a TAP.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_packet::Capabilities;
use gangway_reassembly::FrameSource;
use gangway_session::DeviceStatus;
use rustix::io::{Errno, read, write, writev};

use super::reader::{BATCH, Wire};
use crate::Tally;
use crate::finish::Finisher;
use crate::frame::{Frame, MAX_FRAME_LEN, Tail};
use crate::header::{self, HEADER_LEN};
use crate::ingress::Ingress;

/// Up to this length, copying a frame together costs less than having the kernel gather it.
const MAX_COPIED_LEN: usize = 2048;

pub(crate) struct TapWriter {
    file: Arc<File>,
    capabilities: Capabilities,
    finisher: Finisher,
    /// Joins a frame's virtio header to its head, or to all of it.
    joined: Box<[u8]>,
}

impl TapWriter {
    pub(super) fn new(file: Arc<File>, capabilities: Capabilities) -> Self {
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
        Tail::Private(_) => {}
    }
    let whole = &mut joined[..HEADER_LEN + frame.len];
    frame.copy_out(&mut whole[HEADER_LEN..]);
    write(file, whole)
}

pub(super) struct TapReader {
    file: Arc<File>,
    /// The destination is known only once the frame has been read, so it is read here.
    buffer: Box<[u8]>,
}

impl TapReader {
    pub(super) fn new(file: Arc<File>) -> Self {
        // The spare byte shows up a frame that the kernel had to cut short.
        Self { file, buffer: vec![0; HEADER_LEN + MAX_FRAME_LEN + 1].into() }
    }
}

impl Wire for TapReader {
    fn read(&mut self, ingress: &mut Ingress<'_>, status: &DeviceStatus) -> bool {
        for _ in 0..BATCH {
            let frame = match read(&self.file, &mut self.buffer[..]) {
                Ok(len) => Frame::parse(&self.buffer[..len], Tail::None),
                // The kernel has dropped a frame that a virtio header cannot describe.
                Err(Errno::INVAL) => None,
                Err(error) => {
                    if error != Errno::AGAIN && status.connected.swap(false, Relaxed) {
                        status.warn(format_args!("the TAP is gone: {error}"));
                    }
                    return false;
                }
            };
            if !ingress.take(frame.as_ref()) {
                break;
            }
        }
        true
    }
}
