//! Puts frames into a guest's receive buffers, in a form that the guest has agreed to.

use gangway_reassembly::{Checksum, FrameSource, Offload, finish_checksum, segment};
use gangway_session::{Features, Virtqueue};
use gangway_vring::{Chain, GuestBytes};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use crate::Tally;
use crate::backlog::Backlog;
use crate::frame::Frame;
use crate::header::{self, Capabilities, HEADER_LEN, RECEIVE_FEATURES};

/// Buffers checked at a time.
const BATCH: usize = 32;
/// Waiting frames delivered in a turn.
const DRAIN_BATCH: usize = 64;

enum Failure {
    /// The guest has to post more buffers first.
    Starved,
    /// The guest's buffers cannot hold this frame.
    Unfit,
}

pub(crate) struct RxRing {
    /// `None` for the moment in which the session changes something. Frames wait meanwhile.
    pub(crate) queue: Option<Virtqueue>,
    pub(crate) capabilities: Capabilities,
    mergeable: bool,
    backlog: Backlog,
    /// The first waiting frame has been tried against all the buffers that we know of.
    starved: bool,
    /// Where offloads that the guest lacks are done in software.
    scratch: Vec<u8>,
}

impl RxRing {
    pub(crate) fn new(negotiated: Features) -> Self {
        Self {
            queue: None,
            capabilities: Capabilities::new(negotiated, RECEIVE_FEATURES),
            mergeable: negotiated.has(VIRTIO_NET_F_MRG_RXBUF),
            backlog: Backlog::new(),
            starved: false,
            scratch: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn waiting_frames(&self) -> usize {
        self.backlog.len()
    }

    pub(crate) fn has_buffers(&mut self) -> bool {
        let Some(queue) = &mut self.queue else { return false };
        self.starved &= refill(queue) == 0;
        queue.ring.window_len() > 0
    }

    #[inline]
    pub(crate) fn deliver(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        if !self.capabilities.cover(frame.offload) {
            self.deliver_finished(frame, tally);
        } else if frame.offload.checksum == Checksum::Valid && !self.capabilities.checksum {
            self.enqueue(&Frame { offload: Offload::default(), ..*frame }, tally);
        } else {
            self.enqueue(frame, tally);
        }
    }

    #[inline(never)]
    fn deliver_finished(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize(scratch.len().max(frame.total_len()), 0);
        let bytes = &mut scratch[..frame.total_len()];
        frame.copy_out(0, bytes);
        let mut emit =
            |bytes: &[u8]| self.enqueue(&Frame::private(Offload::default(), bytes), tally);
        if let Some(gso) = frame.offload.gso {
            let failed = segment(bytes, gso.size, emit).is_err();
            tally.rx_dropped_unfit += u64::from(failed);
        } else if let Checksum::Partial { start, offset } = frame.offload.checksum {
            finish_checksum(bytes, start, offset);
            emit(bytes);
        }
        self.scratch = scratch;
    }

    #[inline]
    fn enqueue(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        if self.backlog.is_empty() {
            self.starved = !try_write(self.queue.as_mut(), self.mergeable, frame, tally);
            if !self.starved {
                return;
            }
        }
        if !self.backlog.push(frame) {
            tally.rx_dropped_full += 1;
        }
    }

    /// Delivers waiting frames, and returns whether any left the backlog.
    #[inline]
    pub(crate) fn drain(&mut self, tally: &mut Tally) -> bool {
        let waiting = self.backlog.len();
        if waiting == 0
            || self.starved && self.queue.as_mut().is_none_or(|queue| refill(queue) == 0)
        {
            return false;
        }
        for _ in 0..DRAIN_BATCH {
            let Some(frame) = self.backlog.front() else { break };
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
        Ok(()) => {
            tally.rx_frames += 1;
            tally.rx_bytes += frame.total_len() as u64;
        }
        Err(Failure::Unfit) => tally.rx_dropped_unfit += 1,
        Err(Failure::Starved) => return false,
    }
    true
}

#[inline(always)]
fn write(queue: &mut Virtqueue, mergeable: bool, frame: &Frame<'_>) -> Result<(), Failure> {
    let len = HEADER_LEN + frame.total_len();
    match queue.ring.chain(0) {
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
    let mut left = HEADER_LEN + frame.total_len();
    let count = gather(queue, mergeable, left)?;
    copy(frame, queue.ring.writable_run(count).ok_or(Failure::Unfit)?, count as u16);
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
    room.refresh(&header::encode(frame.offload, buffers));
    room.write(frame.head);
    if let Some(&tail) = frame.tail {
        room.copy_from(tail);
    }
}

/// Brings enough buffers for `len` bytes into the window, and returns how many that takes.
#[inline]
fn gather(queue: &mut Virtqueue, mergeable: bool, len: usize) -> Result<usize, Failure> {
    let (mut count, mut room) = (0, 0);
    while room < len {
        if count == 1 && !mergeable || queue.is_broken() {
            return Err(Failure::Unfit);
        }
        match queue.ring.chain(count).map(|chain| (chain.readable.len(), chain.writable.len())) {
            Some((0, capacity @ HEADER_LEN..)) => {
                count += 1;
                room += capacity;
            }
            Some(_) => queue.fail("a receive buffer is read-only, or smaller than a header"),
            None if refill(queue) > 0 => {}
            None if queue.ring.window_is_full() => return Err(Failure::Unfit),
            None => return Err(Failure::Starved),
        }
    }
    Ok(count)
}

/// Checks more buffers into the window, and returns how many.
fn refill(queue: &mut Virtqueue) -> usize {
    let known = queue.ring.window_len();
    let added = queue.fill(BATCH);
    for chain in queue.ring.chains(known) {
        chain.writable.prefetch(1);
        chain.writable.prefetch_for_writing(HEADER_LEN);
    }
    added
}
