//! A frame on its way through a switch.

use gangway_packet::Offload;
use gangway_packet::ethernet;
use gangway_poll::Cost;
use gangway_reassembly::{FrameSource, Pieces};
use gangway_vring::GuestBytes;

use crate::header::{self, HEADER_LEN};

/// The largest IPv6 packet, behind two VLAN tags.
pub(crate) const MAX_FRAME_LEN: usize = ethernet::HEADER_LEN + 8 + 40 + 65535;
/// How much of a guest's frame is copied to private memory. It covers IPv6 and the longest TCP
/// header behind two VLAN tags.
pub(crate) const HEAD_LEN: usize = 128;

/// A turn ends once it has handed receivers this many segments. A large frame may have to be cut
/// up, and a flooded one is copied for each port, so a count of frames would bound nothing.
pub(crate) const TURN_SEGMENTS: usize = 64;

/// What follows a frame's head.
#[derive(Clone, Copy)]
pub(crate) enum Tail<'a> {
    None,
    /// Still in the sender's memory.
    Guest(&'a GuestBytes<'a>),
    Private(&'a Pieces<'a>),
    /// So many bytes, which a TAP has put where they belong in the receiver's buffers. Such a frame
    /// can be completed there, and go nowhere else.
    InPlace(usize),
}

/// Every decision is taken on `head`, and the receiver gets that very copy.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) offload: Offload,
    /// At least an Ethernet header.
    pub(crate) head: &'a [u8],
    pub(crate) tail: Tail<'a>,
    pub(crate) len: usize,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(crate) fn new(offload: Offload, head: &'a [u8], tail: Tail<'a>) -> Self {
        let tail_len = match tail {
            Tail::None => 0,
            Tail::Guest(bytes) => bytes.len(),
            Tail::Private(pieces) => pieces.total_len(),
            Tail::InPlace(len) => len,
        };
        Self { offload, head, tail, len: head.len() + tail_len }
    }

    #[inline]
    pub(crate) fn private(offload: Offload, bytes: &'a [u8]) -> Self {
        Self::new(offload, bytes, Tail::None)
    }

    /// Checks the length of a frame that comes with no virtio header.
    #[inline(always)]
    pub(crate) fn plain(head: &'a [u8], tail: Tail<'a>) -> Option<Self> {
        let frame = Self::new(Offload::default(), head, tail);
        (head.len() >= ethernet::HEADER_LEN && frame.len <= MAX_FRAME_LEN).then_some(frame)
    }

    /// Checks a sender's virtio header and frame, which start in `private` and go on in `tail`.
    #[inline(always)]
    pub(crate) fn parse(private: &'a [u8], tail: Tail<'a>) -> Option<Self> {
        let (header, head) = private.split_first_chunk::<HEADER_LEN>()?;
        let frame = Self::plain(head, tail)?;
        Some(Self { offload: header::decode(header, frame.len)?, ..frame })
    }

    #[inline]
    pub(crate) fn ethernet_header(&self) -> Option<&[u8; ethernet::HEADER_LEN]> {
        self.head.first_chunk()
    }

    /// About how many frames this would be on a wire.
    #[inline]
    pub(crate) fn segments(&self) -> usize {
        // The sender's word on the length of its headers is no good for a bill.
        const SHORTEST_HEADERS: usize = 42;
        let cut = |size: usize| (self.len.saturating_sub(SHORTEST_HEADERS) + size / 2) / size;
        // By reference: a load that spans several fresh stores waits for all stores before them.
        self.offload.gso.as_ref().map_or(1, |gso| cut(gso.size.get().into()).max(1))
    }

    /// For a rate limit.
    pub(crate) fn cost(&self) -> Cost {
        Cost { count: self.segments() as u64, size: 8 * self.len as u64 }
    }

    #[inline(always)]
    pub(crate) fn write_to(&self, room: &mut GuestBytes<'_>) {
        room.write(self.head);
        match self.tail {
            Tail::None | Tail::InPlace(_) => {}
            Tail::Guest(&bytes) => room.copy_from(bytes),
            Tail::Private(pieces) => pieces.iter().for_each(|piece| _ = room.write(piece)),
        }
    }
}

impl FrameSource for Frame<'_> {
    #[inline]
    fn head(&self) -> &[u8] {
        self.head
    }

    #[inline]
    fn total_len(&self) -> usize {
        self.len
    }

    #[inline]
    fn copy_out(&self, out: &mut [u8]) {
        let (head, mut rest) = out.split_at_mut(self.head.len());
        head.copy_from_slice(self.head);
        match self.tail {
            Tail::None => {}
            Tail::InPlace(_) => rest.fill(0),
            Tail::Guest(&(mut bytes)) => _ = bytes.read(rest),
            Tail::Private(pieces) => {
                for piece in pieces.iter() {
                    let room;
                    (room, rest) = rest.split_at_mut(piece.len());
                    room.copy_from_slice(piece);
                }
            }
        }
    }
}
