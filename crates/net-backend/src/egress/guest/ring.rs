//! Puts frames into a guest's receive buffers, in a form that the guest has agreed to.

use gangway_packet::{Capabilities, Checksum, Offload};
use gangway_reassembly::Spool;
use gangway_session::{Features, Virtqueue};
use gangway_vring::{Chain, GuestBytes};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use crate::counters::Tally;
use crate::egress::finish::Finisher;
use crate::frame::Frame;
use crate::header::{self, HEADER_LEN, RECEIVE_FEATURES};

/// Buffers checked at a time.
const BATCH: usize = 32;
/// Waiting frames delivered in a turn.
const DRAIN_BATCH: usize = 64;
/// For a longer frame, the CPU's own prefetcher does better.
const MAX_PREFETCH_LEN: usize = 256;
const MAX_BACKLOG: usize = 1024;

enum Failure {
    /// The guest has to post more buffers first.
    Starved,
    /// The guest's buffers cannot hold this frame.
    Unfit,
}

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

    /// Delivers waiting frames, and returns whether any left the backlog.
    #[inline]
    pub(super) fn drain(&mut self, tally: &mut Tally) -> bool {
        let waiting = self.backlog.len();
        if waiting == 0
            || self.starved && self.queue.as_mut().is_none_or(|queue| refill(queue, 0) == 0)
        {
            return false;
        }
        for _ in 0..DRAIN_BATCH {
            let Some((&offload, bytes)) = self.backlog.front() else { break };
            let frame = Frame::private(offload, bytes);
            self.starved = !try_write(self.queue.as_mut(), self.mergeable, &frame, tally);
            if self.starved {
                break;
            }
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

#[inline(always)]
fn write(queue: &mut Virtqueue, mergeable: bool, frame: &Frame<'_>) -> Result<(), Failure> {
    let len = HEADER_LEN + frame.len;
    match queue.ring.window().chain(0) {
        Some(Chain { head, readable, writable })
            if readable.is_empty() && writable.len() >= len && !queue.is_broken() =>
        {
            copy(frame, writable, 1);
            queue.ring.take();
            queue.ring.complete(head, len as u32);
            Ok(())
        }
        _ => write_gathered(queue, mergeable, frame),
    }
}

/// For a frame that does not fit the first buffer of the window.
#[inline(never)]
fn write_gathered(
    queue: &mut Virtqueue,
    mergeable: bool,
    frame: &Frame<'_>,
) -> Result<(), Failure> {
    let mut left = HEADER_LEN + frame.len;
    let count = gather(queue, mergeable, left)?;
    copy(frame, queue.ring.window().writable_run(count).ok_or(Failure::Unfit)?, count as u16);
    while left > 0
        && let Some((head, capacity)) = queue.ring.take()
    {
        let written = left.min(capacity as usize);
        queue.ring.complete(head, written as u32);
        left -= written;
    }
    Ok(())
}

#[inline(always)]
fn copy(frame: &Frame<'_>, mut room: GuestBytes<'_>, buffers: u16) {
    room.refresh(&header::encode(&frame.offload, buffers));
    frame.write_to(&mut room);
}

/// Brings enough buffers for `len` bytes into the window, and returns how many that takes.
#[inline]
fn gather(queue: &mut Virtqueue, mergeable: bool, len: usize) -> Result<usize, Failure> {
    let (mut count, mut room) = (0, 0);
    while room < len {
        if count == 1 && !mergeable || queue.is_broken() {
            return Err(Failure::Unfit);
        }
        match queue
            .ring
            .window()
            .chain(count)
            .map(|chain| (chain.readable.len(), chain.writable.len()))
        {
            Some((0, capacity @ HEADER_LEN..)) => {
                count += 1;
                room += capacity;
            }
            Some(_) => queue.fail("a receive buffer is read-only, or smaller than a header"),
            None if refill(queue, len) > 0 => {}
            None if queue.ring.window_is_full() => return Err(Failure::Unfit),
            None => return Err(Failure::Starved),
        }
    }
    Ok(count)
}

/// Checks more buffers into the window, and returns how many. The next frames are probably about
/// `len` long, like the one at hand.
fn refill(queue: &mut Virtqueue, len: usize) -> usize {
    let known = queue.ring.window().len();
    let added = queue.fill(BATCH);
    let end = if len <= MAX_PREFETCH_LEN { len.max(HEADER_LEN + 1) } else { HEADER_LEN + 1 };
    for chain in queue.ring.window().chains(known) {
        chain.writable.prefetch(1);
        chain.writable.prefetch_for_writing(HEADER_LEN..end);
    }
    added
}
