//! Reads frames from a queue of a TAP.
//!
//! A TAP cannot be peeked at, so a frame is read into private memory before its destination is known.
//! The exception is a TAP whose every frame may be seen by one guest. There, a large frame is read
//! straight into that guest's buffers, and fetched back if it turns out to belong elsewhere in them.
//! Small ones are not, since a read in parts costs more than their copy.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gangway_packet::MacAddress;
use gangway_session::DeviceStatus;
use rustix::io::{Errno, read};

use super::batch::Ingress;
use super::reader::{BATCH, Wire};
use crate::egress::Landing;
use crate::frame::{Frame, HEAD_LEN, MAX_FRAME_LEN, Tail};
use crate::header::{self, HEADER_LEN};

/// Frames are read until they take up this much, which stays in the cache, and then forwarded. Code
/// runs much faster in such a stretch than between two system calls.
const STRETCH_LEN: usize = 64 << 10;
/// The spare byte shows up a frame that the kernel had to cut short.
const READ_LEN: usize = HEADER_LEN + MAX_FRAME_LEN + 1;
const CACHE_LINE: usize = 64;
/// The kernel queues a frame microseconds after its filter has passed it, and cannot be preempted
/// in between. So after this long, all that an earlier filter passed is in the queue.
const FILTER_GRACE: Duration = Duration::from_millis(50);

/// The one guest's port on a TAP's switch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SoleTaker {
    pub(crate) port: usize,
    /// The TAP's filter passes only frames for this address, and for groups.
    pub(crate) mac: Option<MacAddress>,
}

impl SoleTaker {
    fn may_see(self, frame: &[u8]) -> bool {
        let destination = frame.first_chunk().copied().map(MacAddress::new);
        self.mac.zip(destination).is_none_or(|(own, to)| to == own || to.is_group())
    }
}

#[derive(Clone, Copy)]
enum Audience {
    Several,
    /// Others' frames may still be queued, until the TAP is found empty after this time.
    Becoming(SoleTaker, Instant),
    One(SoleTaker),
}

pub(crate) struct TapReader {
    file: Arc<File>,
    buffer: Box<[u8]>,
    /// The frames in the buffer that have yet to be forwarded.
    waiting: VecDeque<Range<usize>>,
    audience: Audience,
    /// The last frame that was longer than a head was a large one.
    expects_large: bool,
}

impl TapReader {
    pub(crate) fn new(file: Arc<File>) -> Self {
        Self {
            file,
            buffer: vec![0; STRETCH_LEN + READ_LEN].into(),
            waiting: VecDeque::with_capacity(BATCH),
            audience: Audience::Several,
            expects_large: false,
        }
    }

    /// Call it with `None` before the TAP's filter changes, and with the taker after that.
    pub(crate) fn set_sole_taker(&mut self, taker: Option<SoleTaker>, now: Instant) {
        self.audience =
            taker.map_or(Audience::Several, |taker| Audience::Becoming(taker, now + FILTER_GRACE));
    }

    /// Stops at a large frame, since the next may be read in place.
    fn read_stretch(&mut self) -> Result<(), Errno> {
        let mut start = 0;
        while start <= STRETCH_LEN && self.waiting.len() < BATCH {
            let len = read(&self.file, &mut self.buffer[start..start + READ_LEN])?;
            self.keep(start..start + len);
            if self.expects_large {
                break;
            }
            start = (start + len).next_multiple_of(CACHE_LINE);
        }
        Ok(())
    }

    #[inline]
    fn keep(&mut self, frame: Range<usize>) {
        if frame.len() > HEADER_LEN + HEAD_LEN {
            self.expects_large = header::is_large(&self.buffer[frame.clone()]);
        }
        self.waiting.push_back(frame);
    }

    /// Reads one frame, with all but its head going straight to the guest. `None`, and nothing is
    /// read, if that guest has no place ready.
    fn read_in_place(
        &mut self,
        ingress: &mut Ingress<'_>,
        status: &DeviceStatus,
    ) -> Option<Result<(), Errno>> {
        let (Audience::One(taker), true) = (self.audience, self.expects_large) else { return None };
        let (receiver, _) = ingress.open_receiver(taker.port)?;
        let landing = receiver.landing()?;
        // The buffer leaves a hole for what lands, so that fetching that back makes the frame whole.
        let (prefix, rest) =
            self.buffer[..READ_LEN].split_at_mut(HEADER_LEN + Landing::BYTES.start);
        let (hole, suffix) = rest.split_at_mut(Landing::BYTES.len());
        let len =
            match receiver.room(landing)?.receive_between(prefix, suffix, self.file.as_fd())? {
                Ok(len) => len,
                Err(error) => {
                    return Some(Err(Errno::from_io_error(&error).unwrap_or(Errno::INVAL)));
                }
            };
        let landed = len.saturating_sub(prefix.len());
        if (1..=hole.len()).contains(&landed)
            && let Some(frame) = Frame::parse(prefix, Tail::InPlace(landed))
            && ingress.take_landed(taker.port, landing, &frame)
        {
            return Some(Ok(()));
        }

        if !taker.may_see(&prefix[HEADER_LEN..]) {
            self.audience = Audience::Several;
            status.warn("a frame has got past the TAP's filter; each frame is copied from now on");
        }
        // Only this guest can get the frame, so it could spoil nothing but its own data.
        let room =
            ingress.open_receiver(taker.port).and_then(|(receiver, _)| receiver.room(landing));
        let Some(mut room) = room else { return Some(Err(Errno::FAULT)) };
        let landed = landed.min(hole.len());
        room.read(&mut hole[..landed]);
        self.keep(0..len);
        Some(Ok(()))
    }

    /// Returns how many frames it has forwarded.
    fn forward(&mut self, ingress: &mut Ingress<'_>) -> usize {
        let before = self.waiting.len();
        while ingress.may_go_on()
            && let Some(frame) = self.waiting.pop_front()
        {
            ingress.take(Frame::parse(&self.buffer[frame], Tail::None).as_ref());
        }
        before - self.waiting.len()
    }

    fn stop_reading(&mut self, error: Errno, now: Instant, status: &DeviceStatus) {
        if error != Errno::AGAIN {
            self.audience = Audience::Several;
            status.connected.store(false, Relaxed);
        } else if let Audience::Becoming(taker, time) = self.audience
            && now >= time
        {
            self.audience = Audience::One(taker);
        }
    }
}

impl Wire for TapReader {
    fn read(&mut self, ingress: &mut Ingress<'_>, status: &DeviceStatus) -> bool {
        let mut count = self.forward(ingress);
        while count < BATCH && ingress.may_go_on() {
            let outcome =
                self.read_in_place(ingress, status).unwrap_or_else(|| self.read_stretch());
            count += self.forward(ingress).max(1);
            match outcome {
                Ok(()) => {}
                // The kernel has dropped a frame that a virtio header cannot describe, or for which
                // the guest's memory was gone.
                Err(Errno::INVAL | Errno::FAULT) => {
                    self.expects_large = false;
                    ingress.take(None);
                }
                Err(error) => {
                    self.stop_reading(error, ingress.now, status);
                    return !self.waiting.is_empty();
                }
            }
        }
        true
    }

    fn alarm(&self) -> Option<Instant> {
        match self.audience {
            Audience::Becoming(_, time) => Some(time),
            Audience::Several | Audience::One(_) => None,
        }
    }
}
