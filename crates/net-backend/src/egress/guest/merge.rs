//! A guest's receive buffers, as the place where a coalescer puts its frames.

use std::ops::Range;
use std::time::Instant;

use gangway_packet::checksum::add;
use gangway_reassembly::{Merged, Pieces, Sink};
use gangway_session::Virtqueue;
use gangway_vring::GuestBytes;

use super::ring::RxRing;
use crate::counters::Tally;
use crate::frame::{Frame, Tail};

pub(super) struct RingSink<'a> {
    pub(super) ring: &'a mut RxRing,
    pub(super) tally: &'a mut Tally,
    pub(super) now: Instant,
}

impl RingSink<'_> {
    #[inline]
    fn count(&mut self, merged: Merged) {
        self.tally.held_frames += 1;
        self.tally.held_nanos += (self.now - merged.since).as_nanos() as u64;
        if merged.segments > 1 {
            self.tally.merged_frames += 1;
            self.tally.merged_segments += u64::from(merged.segments);
        }
    }
}

impl Sink for RingSink<'_> {
    type Frame<'a> = Frame<'a>;

    fn deliver(&mut self, merged: Merged, head: &[u8], tail: Pieces<'_>) {
        self.count(merged);
        self.ring.deliver(&Frame::new(merged.offload, head, Tail::Private(&tail)), self.tally);
    }

    fn open(&mut self) {
        self.ring.begin_in_place();
    }

    #[inline(always)]
    fn append(
        &mut self,
        at: usize,
        segment: &Frame<'_>,
        payload: Range<usize>,
        needs_sum: bool,
    ) -> Option<u16> {
        let room = self.ring.room(at..at + payload.len())?;
        Some(copy_payload(segment, payload, room, needs_sum))
    }

    fn close(&mut self, merged: Merged, headers: &[u8], len: usize) {
        self.count(merged);
        if merged.segments > 1 {
            self.tally.merged_in_place += u64::from(merged.segments);
        }
        self.ring.complete_in_place(&merged.offload, headers, len, self.tally);
    }

    fn is_behind(&self) -> bool {
        self.ring.waiting_frames() > 0
            || self.ring.queue.as_ref().is_some_and(Virtqueue::is_driver_behind)
    }
}

/// `room` is as long as the payload, and so keeps any padding out.
#[inline(always)]
fn copy_payload(
    segment: &Frame<'_>,
    payload: Range<usize>,
    mut room: GuestBytes<'_>,
    needs_sum: bool,
) -> u16 {
    let (mut sum, len) = (0, room.len());
    let mut include = |room_before: usize, part: u16| {
        // At an odd offset, each byte belongs in the other half of its word.
        sum = add(sum, if (len - room_before) % 2 == 1 { part.swap_bytes() } else { part });
    };
    let mut write = |room: &mut GuestBytes<'_>, bytes: &[u8]| match needs_sum {
        true => include(room.len(), room.write_and_sum(bytes)),
        false => _ = room.write(bytes),
    };
    write(&mut room, &segment.head[payload.start..]);
    match segment.tail {
        Tail::None | Tail::InPlace(_) => {}
        Tail::Private(pieces) => pieces.iter().for_each(|piece| write(&mut room, piece)),
        Tail::Guest(&bytes) if needs_sum => include(room.len(), room.copy_and_sum(bytes)),
        Tail::Guest(&bytes) => room.copy_from(bytes),
    }
    sum
}
