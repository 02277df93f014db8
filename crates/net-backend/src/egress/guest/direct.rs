//! Ways into a guest's receive buffers for callers that move the bytes themselves.

use std::ops::Range;
use std::time::Instant;

use gangway_packet::{Checksum, Glance, flow_hash};
use gangway_reassembly::Forecast;
use gangway_vring::{GuestBytes, Queue};

use super::merge::RingSink;
use super::receiver::{Receiver, Target};
use crate::counters::Tally;
use crate::frame::{Frame, HEAD_LEN};

/// The queue in whose next buffers a large frame is expected.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    position: usize,
}

impl Landing {
    /// The part of the frame that goes there: from its head to the end of the largest that every
    /// driver has room for.
    pub(crate) const BYTES: Range<usize> = HEAD_LEN..65550;
}

impl Receiver {
    /// The ring that would get any frame with no offloads as it is, and at once.
    #[inline(always)]
    pub(crate) fn open_ring(&mut self) -> Option<&mut Queue> {
        let [Target::Here { position }] = *self.targets else { return None };
        let (queue, _) = self.queues.get_mut(position)?;
        let is_direct = queue.coalescer.is_none() && queue.ring.waiting_frames() == 0;
        let ring = queue.ring.queue.as_mut().filter(|ring| is_direct && !ring.is_broken())?;
        Some(&mut ring.ring)
    }

    /// Delivers a frame that is not a large one, if that takes no more than a copy to one buffer.
    /// The caller counts it.
    #[inline(always)]
    pub(crate) fn put(
        &mut self,
        glance: Glance,
        checksum: Checksum,
        head: &[u8],
        rest: GuestBytes<'_>,
    ) -> bool {
        let Some(Target::Here { position }) = self.target(|| glance.hash) else { return false };
        let Some((queue, _)) = self.queues.get_mut(position) else { return false };
        queue.coalescer.as_ref().is_none_or(|coalescer| coalescer.ignores(glance))
            && queue.ring.put(checksum, head, rest)
    }

    /// Whether the last frame's queue has one.
    #[inline(always)]
    pub(crate) fn has_open_frame(&self) -> bool {
        let coalescer =
            self.queues.get(self.recent).and_then(|(queue, _)| queue.coalescer.as_ref());
        coalescer.is_some_and(|coalescer| coalescer.has_open_frame())
    }

    /// Has `feed` add segments to that frame, in the room that follows it. Returns how many it added.
    #[inline(always)]
    pub(crate) fn feed(
        &mut self,
        now: Instant,
        tally: &mut Tally,
        feed: impl FnOnce(&mut Forecast, GuestBytes<'_>),
    ) -> usize {
        let Some((queue, _)) = self.queues.get_mut(self.recent) else { return 0 };
        let Some(coalescer) = &mut queue.coalescer else { return 0 };
        let mut sink = RingSink { ring: &mut queue.ring, tally, now };
        coalescer.feed(now, &mut sink, |forecast, at, sink| {
            let wanted = at..at + forecast.left() * forecast.payload_len();
            let room = sink.ring.room_within(wanted);
            if let Some(room) = room.filter(|room| room.len() >= forecast.payload_len()) {
                feed(forecast, room);
            }
        })
    }

    /// A guess at where a large frame would go. A wrong one costs a further copy, so there is none
    /// while frames go to several queues in turn.
    #[inline]
    pub(crate) fn landing(&mut self) -> Option<Landing> {
        let (queue, _) = self.queues.get_mut(self.recent).filter(|_| self.is_steady)?;
        let takes_large_frames = queue.ring.capabilities.tso4 || queue.ring.capabilities.tso6;
        // Held segments may have to go first, into these very buffers.
        let is_holding = queue.coalescer.as_ref().is_some_and(|coalescer| !coalescer.is_empty());
        if is_holding || !takes_large_frames {
            return None;
        }
        queue.ring.begin_in_place();
        Some(Landing { position: self.recent })
    }

    #[inline]
    pub(crate) fn room(&mut self, landing: Landing) -> Option<GuestBytes<'_>> {
        self.queues[landing.position].0.ring.room(Landing::BYTES)
    }

    /// Delivers a frame that has landed, if the guess was right. Otherwise its room is as it was.
    #[inline]
    pub(crate) fn accept(
        &mut self,
        landing: Landing,
        frame: &Frame<'_>,
        tally: &mut Tally,
    ) -> bool {
        let position = landing.position;
        let is_right_queue =
            self.target(|| flow_hash(frame.head)) == Some(Target::Here { position });
        let ring = &mut self.queues[position].0.ring;
        let is_right = is_right_queue
            && frame.offload.gso.is_some()
            && ring.capabilities.cover(&frame.offload);
        if is_right {
            ring.complete_in_place(&frame.offload, frame.head, frame.len, tally);
            tally.read_in_place += 1;
        }
        is_right
    }
}
