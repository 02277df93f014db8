//! A frame on its way through the switch.

use gangway_reassembly::{FrameSource, Offload};
use gangway_vring::GuestBytes;

use crate::header::{self, HEADER_LEN};

pub(crate) const ETHERNET_HEADER_LEN: usize = 14;
/// The largest IPv6 packet, behind two VLAN tags.
pub(crate) const MAX_FRAME_LEN: usize = ETHERNET_HEADER_LEN + 8 + 40 + 65535;
/// How much of a guest's frame is copied to private memory. It covers IPv6 and the longest TCP
/// header behind two VLAN tags.
pub(crate) const HEAD_LEN: usize = 128;

/// Every decision is taken on `head`, and the receiver gets that very copy.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) offload: Offload,
    pub(crate) head: &'a [u8],
    /// The rest, if it is still in the sender's memory.
    pub(crate) tail: Option<&'a GuestBytes<'a>>,
}

impl<'a> Frame<'a> {
    /// Checks a sender's virtio header and frame, which start in `private` and go on in `tail`.
    #[inline(always)]
    pub(crate) fn parse(private: &'a [u8], tail: Option<&'a GuestBytes<'a>>) -> Option<Self> {
        let (header, head) = private.split_first_chunk::<HEADER_LEN>()?;
        let len = head.len() + tail.map_or(0, |tail| tail.len());
        if head.len() < ETHERNET_HEADER_LEN || len > MAX_FRAME_LEN {
            return None;
        }
        Some(Self { offload: header::decode(header, len)?, head, tail })
    }

    #[inline]
    pub(crate) fn private(offload: Offload, bytes: &'a [u8]) -> Self {
        Self { offload, head: bytes, tail: None }
    }

    /// The destination and the source.
    #[inline]
    pub(crate) fn addresses(&self) -> [[u8; 6]; 2] {
        let addresses = self.head.as_chunks().0;
        [addresses[0], addresses[1]]
    }
}

impl FrameSource for Frame<'_> {
    #[inline]
    fn head(&self) -> &[u8] {
        self.head
    }

    #[inline]
    fn total_len(&self) -> usize {
        self.head.len() + self.tail.map_or(0, |tail| tail.len())
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) {
        let (from_head, from_tail) = out.split_at_mut(out.len().min(self.head.len() - offset));
        from_head.copy_from_slice(&self.head[offset..offset + from_head.len()]);
        if let Some(&(mut tail)) = self.tail {
            tail.read(from_tail);
        }
    }
}
