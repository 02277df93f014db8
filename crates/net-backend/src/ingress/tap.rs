//! Reads frames from a queue of a TAP.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_session::DeviceStatus;
use rustix::io::{Errno, read};

use super::batch::Ingress;
use super::reader::{BATCH, Wire};
use crate::frame::{Frame, MAX_FRAME_LEN, Tail};
use crate::header::HEADER_LEN;

pub(crate) struct TapReader {
    file: Arc<File>,
    /// The destination is known only once the frame has been read, so it is read here.
    buffer: Box<[u8]>,
}

impl TapReader {
    pub(crate) fn new(file: Arc<File>) -> Self {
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
