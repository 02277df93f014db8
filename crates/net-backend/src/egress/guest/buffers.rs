//! Finds room for a frame in a ring's next buffers, and writes it there.

use std::ops::Range;

use gangway_session::Virtqueue;
use gangway_vring::{Chain, GuestBytes};

use crate::frame::Frame;
use crate::header::{self, HEADER_LEN};

/// Buffers checked at a time.
const BATCH: usize = 32;
/// For longer frames, a whole batch is too much to fetch ahead.
pub(super) const MAX_PREFETCH_LEN: usize = 256;
/// For a longer one, most buffers hold the middle of a frame, which is written in one sweep.
const LARGE_LEN: usize = 16 << 10;

pub(super) enum Failure {
    /// The guest has to post more buffers first.
    Starved,
    /// The guest's buffers cannot hold this frame.
    Unfit,
}

/// The buffers at the front of the window that one frame takes up so far.
#[derive(Default)]
pub(super) struct Gathered {
    count: usize,
    room: usize,
    /// The buffer in which the last write began, and the room before it. Later writes skip those.
    current: usize,
    room_before: usize,
}

impl Gathered {
    /// The place of some `bytes` of the frame, as far as the guest has posted buffers for them.
    #[inline(always)]
    pub(super) fn room<'a>(
        &mut self,
        queue: &'a mut Virtqueue,
        mergeable: bool,
        bytes: Range<usize>,
    ) -> Option<GuestBytes<'a>> {
        let start = HEADER_LEN + bytes.start;
        // With fewer buffers than that, the room is shorter.
        let _ = gather(queue, mergeable, HEADER_LEN + bytes.end, self);
        let window = queue.ring.window();
        while self.current < self.count
            && let Some(capacity) = window.chain(self.current).map(|chain| chain.writable.len())
            && self.room_before + capacity <= start
        {
            self.current += 1;
            self.room_before += capacity;
        }
        let mut room = window.writable_run(self.current..self.count)?;
        room.skip(start - self.room_before);
        Some(room.truncated(bytes.len()))
    }
}

#[inline(always)]
pub(super) fn write(
    queue: &mut Virtqueue,
    mergeable: bool,
    frame: &Frame<'_>,
) -> Result<(), Failure> {
    let len = HEADER_LEN + frame.len;
    match queue.ring.window().chain(0) {
        Some(Chain { readable, writable, .. })
            if readable.is_empty() && writable.len() >= len && !queue.is_broken() =>
        {
            copy(frame, writable, 1);
            queue.ring.complete_written(1, len as u32);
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
    let len = HEADER_LEN + frame.len;
    let mut gathered = Gathered::default();
    gather(queue, mergeable, len, &mut gathered)?;
    let count = gathered.count;
    copy(frame, queue.ring.window().writable_run(0..count).ok_or(Failure::Unfit)?, count as u16);
    queue.ring.complete_written(count, len as u32);
    Ok(())
}

#[inline(always)]
fn copy(frame: &Frame<'_>, mut room: GuestBytes<'_>, buffers: u16) {
    room.refresh(&header::encode(&frame.offload, buffers));
    frame.write_to(&mut room);
}

/// Brings enough buffers for `len` bytes into the window.
#[inline(always)]
fn gather(
    queue: &mut Virtqueue,
    mergeable: bool,
    len: usize,
    Gathered { count, room, .. }: &mut Gathered,
) -> Result<(), Failure> {
    while *room < len {
        if *count == 1 && !mergeable || queue.is_broken() {
            return Err(Failure::Unfit);
        }
        match queue
            .ring
            .window()
            .chain(*count)
            .map(|chain| (chain.readable.len(), chain.writable.len()))
        {
            Some((0, capacity @ HEADER_LEN..)) => {
                *count += 1;
                *room += capacity;
            }
            Some(_) => queue.fail("a receive buffer is read-only, or smaller than a header"),
            None if refill(queue, len) > 0 => {}
            None if queue.ring.window_is_full() => return Err(Failure::Unfit),
            None => return Err(Failure::Starved),
        }
    }
    Ok(())
}

/// Checks more buffers into the window, and returns how many. The next frames are probably about
/// `len` long, like the one at hand.
#[inline(never)]
pub(super) fn refill(queue: &mut Virtqueue, len: usize) -> usize {
    let known = queue.ring.window().len();
    let added = queue.fill(BATCH);
    if len > LARGE_LEN {
        return added;
    }
    let end = if len <= MAX_PREFETCH_LEN { len.max(HEADER_LEN + 1) } else { HEADER_LEN + 1 };
    for chain in queue.ring.window().chains(known) {
        chain.writable.prefetch(1);
        chain.writable.prefetch_for_writing(HEADER_LEN..end);
    }
    added
}
