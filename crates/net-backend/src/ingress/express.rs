//! Moves a run of frames from one guest's ring to another's, in loops that decide next to nothing.
//!
//! In a run, all frames have the Ethernet header of one that the switch has just sent, unchanged, to
//! this same guest. The first frame that needs more thought ends it, and takes the general path.

use std::ops::RangeInclusive;
use std::time::Instant;

use gangway_packet::{Checksum, Glance, Offload, ethernet};
use gangway_reassembly::Glimpse;
use gangway_switch::IpFilter;
use gangway_vring::{GuestBytes, Queue, Window};

use super::plain;
use crate::counters::Tally;
use crate::egress::Receiver;
use crate::frame::MAX_FRAME_LEN;
use crate::header::{self, HEADER_LEN};

/// While a frame of such a length is copied, the next is fetched. A shorter one was fetched with
/// its batch.
const FETCHED_AHEAD: RangeInclusive<usize> = 256..=2048;

pub(super) struct Run<'a> {
    pub(super) link: [u8; ethernet::HEADER_LEN],
    /// The sender may leave checksums partial.
    pub(super) has_offload: bool,
    pub(super) ip_filter: Option<&'a IpFilter>,
    pub(super) window: &'a Window,
    /// The chain at which it starts.
    pub(super) first: usize,
}

#[derive(Default)]
pub(super) struct Moved {
    pub(super) frames: usize,
    pub(super) bytes: usize,
}

impl Run<'_> {
    pub(super) fn forward(&self, to: &mut Receiver, now: Instant, tally: &mut Tally) -> Moved {
        if to.has_open_frame() {
            return self.merge(to, now, tally);
        }
        let plain = to.open_ring().map(|ring| self.pass_plain(ring));
        let moved = match (plain, Glance::len_for(&self.link)) {
            (Some((frames @ 1.., bytes)), _) => Moved { frames, bytes },
            (_, Glance::IPV4_LEN) => self.pass::<{ Glance::IPV4_LEN }>(to),
            (_, Glance::IPV6_LEN) => self.pass::<{ Glance::IPV6_LEN }>(to),
            _ => self.pass::<{ ethernet::HEADER_LEN }>(to),
        };
        tally.rx_frames += moved.frames as u64;
        tally.rx_bytes += moved.bytes as u64;
        moved
    }

    /// Returns how many frames and bytes it has moved.
    #[inline(always)]
    fn pass_plain(&self, to: &mut Queue) -> (usize, usize) {
        let (link, from) = (self.link, (self.window, self.first));
        let Some(filter) = self.ip_filter else {
            return plain::forward::<{ ethernet::HEADER_LEN }>(link, from, to, |_| true);
        };
        let allows = |head: &[u8]| filter.passes_at_a_glance(head, Checksum::Unverified);
        match Glance::len_for(&link) {
            Glance::IPV4_LEN => {
                plain::forward::<{ IpFilter::IPV4_GLANCE_LEN }>(link, from, to, allows)
            }
            _ => plain::forward::<{ IpFilter::IPV6_GLANCE_LEN }>(link, from, to, allows),
        }
    }

    /// Copies the start of a chain's frame to `head`, and returns its checksum. `None` unless it is a
    /// frame of the run, and not a large one.
    #[inline(always)]
    fn check(&self, chain: &mut GuestBytes<'_>, head: &mut [u8]) -> Option<Checksum> {
        let len = chain.len().wrapping_sub(HEADER_LEN);
        if !(head.len()..=MAX_FRAME_LEN).contains(&len) {
            return None;
        }
        // Apart, since a load that spans two fresh stores waits for both.
        let mut header = [0; HEADER_LEN];
        chain.read(&mut header);
        chain.read(head);
        if head.first_chunk() != Some(&self.link) {
            return None;
        }
        match header::decode(&header, len)? {
            Offload { gso: Some(_), .. } | Offload { checksum: Checksum::Valid, .. } => None,
            Offload { checksum: Checksum::Partial { .. }, .. } if !self.has_offload => None,
            Offload { checksum, .. } => self
                .ip_filter
                .is_none_or(|it| it.passes_at_a_glance(head, checksum))
                .then_some(checksum),
        }
    }

    /// For frames that no coalescer would hold. `N` bytes of each are looked at.
    #[inline(never)]
    fn pass<const N: usize>(&self, to: &mut Receiver) -> Moved {
        let mut moved = Moved::default();
        for chain in self.window.chains(self.first) {
            let (mut rest, mut head) = (chain.readable, [0; N]);
            if FETCHED_AHEAD.contains(&rest.len())
                && let Some(next) = self.window.chain(self.first + moved.frames + 1)
            {
                next.readable.prefetch(rest.len());
            }
            let Some(checksum) = self.check(&mut rest, &mut head) else { break };
            let Some(glance) = Glance::at(&head) else { break };
            if !to.put(glance, checksum, &head, rest) {
                break;
            }
            moved.frames += 1;
            moved.bytes += head.len() + rest.len();
        }
        moved
    }

    /// For the segments that continue the open frame.
    #[inline(never)]
    fn merge(&self, to: &mut Receiver, now: Instant, tally: &mut Tally) -> Moved {
        let mut bytes = 0;
        let frames = to.feed(now, tally, |forecast, mut room| {
            for chain in self.window.chains(self.first) {
                let (mut segment, glimpse) = (chain.readable, &mut [0; size_of::<Glimpse>()]);
                let Some(checksum) = self.check(&mut { segment }, glimpse) else { break };
                let len = segment.len() - HEADER_LEN;
                if room.len() < forecast.payload_len() || !forecast.matches(glimpse, len, checksum)
                {
                    break;
                }
                segment.skip(HEADER_LEN + forecast.headers_len());
                let mut sum = 0;
                match forecast.needs_sum() {
                    true => sum = room.copy_and_sum(segment),
                    false => room.copy_from(segment),
                }
                if !forecast.accept(glimpse, sum) {
                    break;
                }
                bytes += len;
            }
        });
        Moved { frames, bytes }
    }
}
