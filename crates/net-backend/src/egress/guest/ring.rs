//! Puts frames into a guest's receive buffers, in a form that the guest has agreed to.

use std::ops::Range;

use gangway_packet::{Capabilities, Checksum, Offload};
use gangway_reassembly::Spool;
use gangway_session::{Features, Virtqueue};
use gangway_vring::GuestBytes;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::buffers::{Failure, Gathered, MAX_PREFETCH_LEN, refill, write};
use crate::counters::Tally;
use crate::egress::finish::Finisher;
use crate::frame::{Frame, HEAD_LEN, TURN_SEGMENTS, Tail};
use crate::header::{self, HEADER_LEN, RECEIVE_FEATURES};

const MAX_BACKLOG: usize = 1024;

pub(super) struct RxRing {
    /// `None` for the moment in which the session changes something. Frames wait meanwhile.
    pub(super) queue: Option<Virtqueue>,
    pub(super) capabilities: Capabilities,
    mergeable: bool,
    /// Frames that wait for buffers. They are copies, so that no sender waits too.
    backlog: Spool<Offload>,
    /// The first waiting frame has been tried against all the buffers that we know of.
    starved: bool,
    finisher: Finisher,
    /// Of a frame that is being written in place.
    gathered: Gathered,
}

impl RxRing {
    pub(super) fn new(negotiated: Features) -> Self {
        Self {
            queue: None,
            capabilities: header::capabilities(negotiated, RECEIVE_FEATURES),
            mergeable: negotiated.has(VIRTIO_NET_F_MRG_RXBUF),
            backlog: Spool::new(MAX_BACKLOG),
            starved: false,
            finisher: Finisher::default(),
            gathered: Gathered::default(),
        }
    }

    #[inline]
    pub(super) fn waiting_frames(&self) -> usize {
        self.backlog.len()
    }

    pub(super) fn has_buffers(&mut self) -> bool {
        let Some(queue) = &mut self.queue else { return false };
        self.starved &= refill(queue, 0) == 0;
        !queue.ring.window().is_empty()
    }

    #[inline]
    pub(super) fn deliver(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        if !self.capabilities.cover(&frame.offload) {
            let mut finisher = std::mem::take(&mut self.finisher);
            finisher.finish(frame, tally, |frame, tally| self.enqueue(frame, tally));
            self.finisher = finisher;
        } else if frame.offload.checksum == Checksum::Valid && !self.capabilities.checksum {
            self.enqueue(&Frame { offload: Offload::default(), ..*frame }, tally);
        } else {
            self.enqueue(frame, tally);
        }
    }

    #[inline]
    fn enqueue(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        if self.backlog.is_empty() {
            self.starved = !try_write(self.queue.as_mut(), self.mergeable, frame, tally);
            if !self.starved {
                return;
            }
        }
        if self.backlog.push(frame.offload, frame).is_none() {
            tally.rx_dropped_full += 1;
        }
    }

    /// Writes a frame that is not a large one, if the guest takes it as it is, at once, and in one buffer.
    #[inline(always)]
    pub(super) fn put(&mut self, checksum: Checksum, head: &[u8], rest: GuestBytes<'_>) -> bool {
        let (offload, len) =
            (Offload { checksum, gso: None }, HEADER_LEN + head.len() + rest.len());
        let Some(queue) = &mut self.queue else { return false };
        if !self.backlog.is_empty() || queue.is_broken() || !self.capabilities.cover(&offload) {
            return false;
        }
        if queue.ring.window().is_empty() {
            refill(queue, len);
        }
        let window = queue.ring.window();
        let Some(mut room) = window.plain_writable().next().filter(|room| room.len() >= len) else {
            return false;
        };
        // The next frame is probably as long, and its lines can cross over during this copy.
        if len > MAX_PREFETCH_LEN
            && let Some(next) = window.chain(1)
        {
            next.writable.prefetch_for_writing(HEAD_LEN..len);
        }
        room.refresh(&header::encode(&offload, 1));
        room.write(head);
        room.copy_from(rest);
        queue.ring.complete_written(1, len as u32);
        true
    }

    /// Begins a frame that is written piece by piece. Any other delivery abandons it.
    #[inline]
    pub(super) fn begin_in_place(&mut self) {
        self.gathered = Gathered::default();
    }

    /// The place of some `bytes` of that frame in the guest's buffers, no earlier than the last.
    /// `None` if the buffers are not there yet, or other frames wait for them.
    #[inline(always)]
    pub(super) fn room(&mut self, bytes: Range<usize>) -> Option<GuestBytes<'_>> {
        let len = bytes.len();
        self.room_within(bytes).filter(|room| room.len() == len)
    }

    /// Likewise, for as many of them as the guest has posted buffers for.
    #[inline(always)]
    pub(super) fn room_within(&mut self, bytes: Range<usize>) -> Option<GuestBytes<'_>> {
        let queue = self.queue.as_mut().filter(|_| self.backlog.is_empty())?;
        self.gathered.room(queue, self.mergeable, bytes)
    }

    /// Delivers a frame of `len` bytes, all of which but `head` are in their [`room`](Self::room).
    pub(super) fn complete_in_place(
        &mut self,
        offload: &Offload,
        head: &[u8],
        len: usize,
        tally: &mut Tally,
    ) {
        let frame = Frame::new(*offload, head, Tail::InPlace(len - head.len()));
        match self.queue.as_mut().map(|queue| write(queue, self.mergeable, &frame)) {
            Some(Ok(())) => tally.count_delivery(len),
            // The guest has broken its ring meanwhile.
            _ => tally.rx_dropped_unfit += 1,
        }
    }

    /// Delivers waiting frames, and returns whether any left the backlog.
    #[inline]
    pub(super) fn drain(&mut self, tally: &mut Tally) -> bool {
        let waiting = self.backlog.len();
        if waiting == 0
            || self.starved && self.queue.as_mut().is_none_or(|queue| refill(queue, 0) == 0)
        {
            return false;
        }
        let mut segments = 0;
        while segments < TURN_SEGMENTS {
            let Some((&offload, bytes)) = self.backlog.front() else { break };
            let frame = Frame::private(offload, bytes);
            self.starved = !try_write(self.queue.as_mut(), self.mergeable, &frame, tally);
            if self.starved {
                break;
            }
            segments += frame.segments();
            self.backlog.pop();
        }
        self.backlog.len() < waiting
    }
}

/// Returns whether the frame is dealt with, by delivery or by a drop.
#[inline(always)]
fn try_write(
    queue: Option<&mut Virtqueue>,
    mergeable: bool,
    frame: &Frame<'_>,
    tally: &mut Tally,
) -> bool {
    let Some(queue) = queue else { return false };
    match write(queue, mergeable, frame) {
        Ok(()) => tally.count_delivery(frame.len),
        Err(Failure::Unfit) => tally.rx_dropped_unfit += 1,
        Err(Failure::Starved) => return false,
    }
    true
}
