//! Reads, adds and removes 802.1Q tags.

use gangway_reassembly::{Checksum, Gso, Offload, Pieces};

use crate::frame::{ETHERNET_HEADER_LEN, Frame, HEAD_LEN, Tail};

/// The VLAN of frames that have no tag, and come from no access port.
pub(crate) const UNTAGGED: u16 = 0;

const CUSTOMER_TAG: u16 = 0x8100;
const SERVICE_TAG: u16 = 0x88a8;
const TAG_LEN: usize = 4;
const FIRST_TAG: usize = 12;

/// What a frame's link header says.
pub(crate) struct Tags {
    pub(crate) any: bool,
    /// From the outer tag, if that is an 802.1Q one.
    pub(crate) vlan: u16,
    /// Behind all tags.
    pub(crate) ether_type: u16,
}

impl Tags {
    /// `None` if the head ends among the tags.
    #[inline]
    pub(crate) fn parse(head: &[u8]) -> Option<Self> {
        let word = |at: usize| head.get(at..)?.first_chunk().copied().map(u16::from_be_bytes);
        let mut at = FIRST_TAG;
        while matches!(word(at)?, CUSTOMER_TAG | SERVICE_TAG) {
            at += TAG_LEN;
        }
        let vlan = match word(FIRST_TAG)? {
            CUSTOMER_TAG => word(FIRST_TAG + 2)? & 0xfff,
            _ => UNTAGGED,
        };
        Some(Self { any: at > FIRST_TAG, vlan, ether_type: word(at)? })
    }
}

/// Passes `emit` the frame with a tag for `vlan` added or, for `None`, with its outer tag removed.
/// Returns `None` if the frame's offloads do not allow that.
pub(crate) fn retag<R>(
    frame: &Frame<'_>,
    vlan: Option<u16>,
    emit: impl FnOnce(&Frame<'_>) -> R,
) -> Option<R> {
    let tag = vlan.map(|vlan| [CUSTOMER_TAG, vlan].map(u16::to_be_bytes));
    let (tag, resume_at, growth) = match &tag {
        Some(tag) => (tag.as_flattened(), FIRST_TAG, TAG_LEN as i16),
        None => (&[][..], FIRST_TAG + TAG_LEN, -(TAG_LEN as i16)),
    };
    // Only a frame with no tail has a longer head.
    let head_end = frame.head.len().min(HEAD_LEN);
    let rest = head_end..frame.head.len();
    let rest = Pieces { buffer: frame.head, ranges: std::slice::from_ref(&rest) };
    let tail = if head_end < frame.head.len() { Tail::Private(&rest) } else { frame.tail };

    let (mut head, mut len) = ([0; HEAD_LEN + TAG_LEN], 0);
    for part in [&frame.head[..FIRST_TAG], tag, &frame.head[resume_at..head_end]] {
        head[len..len + part.len()].copy_from_slice(part);
        len += part.len();
    }
    Some(emit(&Frame::new(shift(frame.offload, growth)?, &head[..len], tail)))
}

fn shift(offload: Offload, by: i16) -> Option<Offload> {
    let checksum = match offload.checksum {
        Checksum::Partial { start, offset } => {
            // As on the way in, the field must not lie among the addresses.
            let is_past_addresses = |start: &u16| usize::from(*start) >= ETHERNET_HEADER_LEN;
            Checksum::Partial {
                start: start.checked_add_signed(by).filter(is_past_addresses)?,
                offset,
            }
        }
        other => other,
    };
    let gso =
        offload.gso.map(|gso| Gso { header_len: gso.header_len.saturating_add_signed(by), ..gso });
    Some(Offload { checksum, gso })
}
