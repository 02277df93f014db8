//! The two queues of a port, which move frames in bursts.

use std::collections::VecDeque;

use super::{BATCH, ETHERNET_HEADER_LEN};
use crate::memory::{Area, Buffer, CACHE_LINE, PIECE_LEN, SharedMemory};
use crate::transport::Channel;
use crate::{Error, Result};

pub(super) const RING_SIZE: u16 = 256;
const HEADER_LEN: usize = 12;
/// The header ends the line before. It never changes, so that line stays in both sides' caches.
const FRAME_START: usize = CACHE_LINE;

/// The pieces of shared memory for two rings and their buffers.
pub(super) fn pieces_a_pair(max_frame_len: usize) -> usize {
    let buffers_a_piece = PIECE_LEN / (FRAME_START + max_frame_len).next_multiple_of(CACHE_LINE);
    2 + (2 * usize::from(RING_SIZE)).div_ceil(buffers_a_piece)
}

struct Side {
    channel: Channel,
    /// By head.
    buffers: Vec<Area>,
    max_frame_len: usize,
}

impl Side {
    fn new(channel: Channel, memory: &SharedMemory, max_frame_len: usize) -> Result<Self> {
        let buffers =
            (0..channel.ring.parts().size).map(|_| memory.take(FRAME_START + max_frame_len));
        Ok(Self { buffers: buffers.collect::<Result<_>>()?, channel, max_frame_len })
    }

    #[inline]
    fn next_buffer(&self) -> Option<&Area> {
        self.channel.ring.next_head().map(|head| &self.buffers[usize::from(head)])
    }
}

/// A header and `len` bytes of frame.
#[inline]
fn packet(area: &Area, len: usize) -> Buffer {
    let address = area.buffer().address + (FRAME_START - HEADER_LEN) as u64;
    Buffer { address, len: (HEADER_LEN + len) as u32 }
}

/// The receiving half of a queue pair.
pub struct ReceiveQueue {
    side: Side,
    /// The heads and lengths of frames that are still in their buffers, the oldest first.
    arrived: VecDeque<(u16, usize)>,
}

impl ReceiveQueue {
    pub(super) fn new(channel: Channel, memory: &SharedMemory, max_len: usize) -> Result<Self> {
        let side = Side::new(channel, memory, max_len)?;
        let mut queue = Self { side, arrived: VecDeque::with_capacity(BATCH) };
        queue.post_buffers().map(|()| queue)
    }

    /// Up to 32 frames that have arrived. Those that are not taken from the burst come again in the next.
    #[inline]
    pub fn receive(&mut self) -> Result<Burst<'_>> {
        if self.arrived.is_empty() {
            self.take_batch()?;
        }
        Ok(Burst { buffers: &self.side.buffers, arrived: &mut self.arrived })
    }

    /// Only while nothing has `arrived`, since those buffers count as free.
    #[inline]
    fn post_buffers(&mut self) -> Result<()> {
        let side = &mut self.side;
        while let Some(room) = side.next_buffer().map(|area| packet(area, side.max_frame_len)) {
            side.channel.ring.add(&[], &[room])?;
        }
        side.channel.notify()
    }

    fn take_batch(&mut self) -> Result<()> {
        let ring = &self.side.channel.ring;
        if ring.free_descriptors() >= ring.parts().size.div_ceil(8) {
            self.post_buffers()?;
        }
        while self.arrived.len() < BATCH
            && let Some(done) = self.side.channel.ring.pop()?
        {
            let len = (done.written as usize).checked_sub(HEADER_LEN);
            let len = len.ok_or_else(|| Error::Lie("sent a frame without its header".into()))?;
            self.side.buffers[usize::from(done.head)].prefetch(FRAME_START..FRAME_START + 1);
            self.arrived.push_back((done.head, len));
        }
        Ok(())
    }
}

/// Frames that have arrived, the oldest first.
pub struct Burst<'a> {
    buffers: &'a [Area],
    arrived: &'a mut VecDeque<(u16, usize)>,
}

impl Burst<'_> {
    /// The lengths of the frames that are left, so that room can be found before they are taken.
    #[inline]
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> {
        self.arrived.iter().map(|&(_, len)| len)
    }
}

impl<'a> Iterator for Burst<'a> {
    type Item = Arrival<'a>;

    #[inline]
    fn next(&mut self) -> Option<Arrival<'a>> {
        let (head, len) = self.arrived.pop_front()?;
        if let Some(&(next, len)) = self.arrived.front() {
            self.buffers[usize::from(next)].prefetch(FRAME_START + CACHE_LINE..FRAME_START + len);
        }
        Some(Arrival { area: &self.buffers[usize::from(head)], at: FRAME_START, unread: len })
    }
}

/// A frame that is still in shared memory. Each of its bytes can be read once.
pub struct Arrival<'a> {
    area: &'a Area,
    at: usize,
    unread: usize,
}

impl Arrival<'_> {
    /// How many of its bytes are left.
    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Copies as many of the next bytes as fit, and returns their number.
    #[inline]
    pub fn read(&mut self, room: &mut [u8]) -> usize {
        let len = room.len().min(self.unread);
        self.area.read(self.at, &mut room[..len]);
        (self.at, self.unread) = (self.at + len, self.unread - len);
        len
    }
}

/// The sending half of a queue pair.
pub struct SendQueue(Side);

impl SendQueue {
    pub(super) fn new(channel: Channel, memory: &SharedMemory, max_len: usize) -> Result<Self> {
        Side::new(channel, memory, max_len).map(Self)
    }

    /// Sends copies of as many frames as there is room for, and returns their number. Each frame is
    /// given as its pieces. One of a wrong length ends the burst, and is an error if it comes first.
    #[inline]
    pub fn send<'a, Pieces>(&mut self, frames: impl IntoIterator<Item = Pieces>) -> Result<usize>
    where
        Pieces: IntoIterator<Item = &'a [u8]> + Clone,
    {
        let mut count = 0;
        for pieces in frames {
            match self.add(pieces) {
                Ok(true) => count += 1,
                Ok(false) => break,
                Err(Error::Invalid(_)) if count > 0 => break,
                Err(error) => return Err(error),
            }
        }
        self.flush().map(|()| count)
    }

    #[inline]
    pub(super) fn has_room(&mut self) -> Result<bool> {
        let ring = &mut self.0.channel.ring;
        if ring.free_descriptors() == 0 {
            while ring.pop()?.is_some() {}
        }
        Ok(ring.free_descriptors() > 0)
    }

    #[inline(always)]
    pub(super) fn add<'a>(
        &mut self,
        pieces: impl IntoIterator<Item = &'a [u8]> + Clone,
    ) -> Result<bool> {
        let len = pieces.clone().into_iter().map(<[u8]>::len).sum();
        if !(ETHERNET_HEADER_LEN..=self.0.max_frame_len).contains(&len) {
            return Err(Error::Invalid("a frame is too short, or longer than its queue takes"));
        }
        self.has_room()?;
        let Some(area) = self.0.next_buffer() else { return Ok(false) };
        let mut at = FRAME_START;
        for piece in pieces {
            area.write(at, piece);
            at += piece.len();
        }
        let packet = packet(area, len);
        self.0.channel.ring.add(&[packet], &[])?;
        if let Some(next) = self.0.next_buffer() {
            next.prefetch_for_writing(FRAME_START..FRAME_START + len);
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn flush(&mut self) -> Result<()> {
        self.0.channel.notify()
    }
}
