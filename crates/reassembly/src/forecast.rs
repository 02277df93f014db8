//! The next segments of an open frame, as they are if they are like the last.
//!
//! Most are: they differ only in a few fields that count up, and in their checksums. Comparing a segment
//! with that takes a fraction of parsing it. One that does not match may still join, the slow way.

use gangway_packet::checksum::{INTACT, add, sum};
use gangway_packet::fields::{ipv4, read_u16, read_u32, tcp};
use gangway_packet::{Checksum, IpVersion, Layout};

use crate::merge::Segment;

const GLIMPSE_LEN: usize = 96;

/// The start of a frame. It has room for IPv6 and TCP's timestamps behind two tags.
pub type Glimpse = [u8; GLIMPSE_LEN];

pub struct Forecast {
    /// The headers with their changing fields zeroed, and a mask of all else in them.
    fixed: Glimpse,
    mask: Glimpse,
    layout: Layout,
    checksum: Checksum,
    /// What the fixed fields add to the checksums.
    ip_sum: u16,
    tcp_sum: u16,
    sequence: u32,
    id: u16,
    id_step: u16,
    payload_len: u16,
    /// How many more the frame has room for.
    left: u16,
}

impl Forecast {
    /// For `left` segments after `last`, which starts with `head`, is full, and is not pushed.
    #[inline]
    pub(crate) fn after(
        (layout, last, head): (Layout, Segment, &[u8]),
        id_step: u16,
        left: u16,
    ) -> Option<Self> {
        // No further segment may have CWR.
        if layout.payload > GLIMPSE_LEN || last.has_cwr() {
            return None;
        }
        let (ip, transport) = (layout.ip.start, layout.ip.transport);
        let mut mask = [0; GLIMPSE_LEN];
        mask[..layout.payload].fill(0xff);
        mask[transport + tcp::SEQUENCE..][..4].fill(0);
        // A partial checksum is the same in all.
        if !matches!(last.checksum, Checksum::Partial { .. }) {
            mask[transport + tcp::CHECKSUM..][..2].fill(0);
        }
        if layout.ip.version == IpVersion::V4 {
            mask[ip + ipv4::ID..][..2].fill(0);
            mask[ip + ipv4::CHECKSUM..][..2].fill(0);
        }
        let mut fixed = [0; GLIMPSE_LEN];
        fixed[..layout.payload].copy_from_slice(&head[..layout.payload]);
        fixed.iter_mut().zip(mask).for_each(|(byte, mask)| *byte &= mask);
        let pseudo_sum = layout.pseudo_sum(&fixed, last.end(layout));
        Some(Self {
            ip_sum: sum(0, &fixed[ip..transport]),
            tcp_sum: sum(pseudo_sum, &fixed[transport..layout.payload]),
            fixed,
            mask,
            layout,
            checksum: last.checksum,
            sequence: last.next_sequence(),
            id: last.id.wrapping_add(id_step),
            id_step,
            payload_len: last.payload_len,
            left,
        })
    }

    #[inline(always)]
    pub fn headers_len(&self) -> usize {
        self.layout.payload
    }

    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.payload_len.into()
    }

    #[inline(always)]
    pub fn left(&self) -> usize {
        self.left.into()
    }

    /// Whether the sender has left the payload to be checked.
    #[inline(always)]
    pub fn needs_sum(&self) -> bool {
        self.checksum == Checksum::Unverified
    }

    /// Whether a frame of `len` bytes, which is not a large one, has the headers of the next segment.
    /// What lies behind the headers in `glimpse` plays no part.
    #[inline(always)]
    pub fn matches(&self, glimpse: &Glimpse, len: usize, checksum: Checksum) -> bool {
        let differences = (0..GLIMPSE_LEN)
            .fold(0, |differences, at| differences | glimpse[at] & self.mask[at] ^ self.fixed[at]);
        let (ip, transport) = (self.layout.ip.start, self.layout.ip.transport);
        let has_next_ip_header = || {
            let (id, ip_checksum) =
                (read_u16(glimpse, ip + ipv4::ID), read_u16(glimpse, ip + ipv4::CHECKSUM));
            id == self.id && add(add(id, ip_checksum), self.ip_sum) == INTACT
        };
        differences == 0
            && self.left > 0
            && len == self.headers_len() + self.payload_len()
            && checksum == self.checksum
            && read_u32(glimpse, transport + tcp::SEQUENCE) == self.sequence
            && (self.layout.ip.version == IpVersion::V6 || has_next_ip_header())
    }

    /// Counts the segment that has just matched as part of the frame, unless its checksum is bad.
    /// `payload_sum` is that of its copy in the frame, if that [is needed](Self::needs_sum).
    #[inline(always)]
    #[must_use]
    pub fn accept(&mut self, glimpse: &Glimpse, payload_sum: u16) -> bool {
        if self.needs_sum() {
            let sequence = add((self.sequence >> 16) as u16, self.sequence as u16);
            let field = read_u16(glimpse, self.layout.ip.transport + tcp::CHECKSUM);
            if add(add(add(sequence, field), self.tcp_sum), payload_sum) != INTACT {
                return false;
            }
        }
        self.sequence = self.sequence.wrapping_add(self.payload_len.into());
        self.id = self.id.wrapping_add(self.id_step);
        self.left -= 1;
        true
    }
}
