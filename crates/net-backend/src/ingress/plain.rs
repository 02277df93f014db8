//! The express path at its simplest, for a receiver with one queue and no coalescer, as poll-mode
//! drivers are.
//!
//! A frame is plain if it has no offloads and lies in one buffer. Only its first bytes are looked at.

use gangway_packet::Offload;
use gangway_packet::ethernet;
use gangway_vring::{Queue, Window};

use crate::frame::MAX_FRAME_LEN;
use crate::header::{self, HEADER_LEN};

/// The start of a receive buffer was fetched when it entered the window.
const PREFETCHED_LEN: usize = 128;

/// Starts at the chain `first` of `from`, and shows `allows` the first `N` bytes of each frame.
/// Returns how many frames and bytes it moved.
#[inline(never)]
pub(super) fn forward<const N: usize>(
    link: [u8; ethernet::HEADER_LEN],
    (from, first): (&Window, usize),
    to: &mut Queue,
    allows: impl Fn(&[u8]) -> bool,
) -> (usize, usize) {
    let (mut frames, mut bytes) = (from.plain_readable(first), 0);
    let plain_header = header::encode(&Offload::default(), 1);
    let count = to.fill_plain(|mut room| {
        let mut frame = frames.next()?;
        let (len, mut header, mut head) = (frame.len(), [0; HEADER_LEN], [0; N]);
        if len < HEADER_LEN + N || len > room.len().min(HEADER_LEN + MAX_FRAME_LEN) {
            return None;
        }
        frame.read(&mut header);
        frame.read(&mut head);
        // The first two bytes are the flags and the type of segmentation.
        if header[..2] != [0, 0] || head.first_chunk() != Some(&link) || !allows(&head) {
            return None;
        }
        // The copy would ask for these lines one by one.
        room.prefetch_for_writing(PREFETCHED_LEN..len);
        room.refresh(&plain_header);
        room.write(&head);
        room.copy_from(frame);
        bytes += len - HEADER_LEN;
        Some(len as u32)
    });
    (count, bytes)
}
