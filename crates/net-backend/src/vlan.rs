//! Adds and removes 802.1Q tags.

use gangway_packet::ethernet::{CUSTOMER_TAG, FIRST_TAG, TAG_LEN};
use gangway_packet::{Checksum, Gso, Offload};
use gangway_reassembly::Pieces;

use crate::frame::{Frame, HEAD_LEN, Tail};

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
            Checksum::Partial { start: start.checked_add_signed(by)?, offset }
        }
        other => other,
    };
    let gso =
        offload.gso.map(|gso| Gso { header_len: gso.header_len.saturating_add_signed(by), ..gso });
    Some(Offload { checksum, gso })
}
