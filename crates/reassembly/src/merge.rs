//! Which segments may be merged, and what they become.
//!
//! The rules keep one promise: cutting the merged frame at its segment size gives back the segments
//! that came in.

use std::num::NonZeroU16;

use gangway_packet::checksum::{INTACT, add, sum};
use gangway_packet::fields::{ipv4, read_u16, tcp};
use gangway_packet::{Checksum, Gso, GsoKind, IpVersion, Layout, Offload, ethernet};

use crate::FrameSource;

/// The longest merged frame. It fits IP's length fields, and any driver's largest buffer.
pub(crate) const MAX_LEN: usize = 65535;
/// Two VLAN tags. A guest need not understand a large frame with more.
const MAX_LINK_HEADER_LEN: usize = ethernet::HEADER_LEN + 2 * ethernet::TAG_LEN;
/// The link header, IPv6 and the longest TCP header.
pub(crate) const MAX_HEADERS_LEN: usize = MAX_LINK_HEADER_LEN + 40 + 60;

/// The bits that all segments of a frame share: all but the lengths, the checksums, the ID, the
/// sequence number, CWR and PSH.
const IPV4_SHARED: [u8; 20] = mask_without(&[2, 3, 4, 5, 10, 11]);
const IPV6_SHARED: [u8; 40] = mask_without(&[4, 5]);
const TCP_SHARED: [u8; 20] = {
    let mut mask = mask_without(&[4, 5, 6, 7, 16, 17]);
    mask[tcp::FLAGS] = !(tcp::CWR | tcp::PSH);
    mask
};

const fn mask_without<const N: usize>(mut offsets: &[usize]) -> [u8; N] {
    let mut mask = [0xff; N];
    while let [offset, rest @ ..] = offsets {
        mask[*offset] = 0;
        offsets = rest;
    }
    mask
}

/// Whether two frames of this layout agree in every header field that a merged frame has once.
#[inline]
pub(crate) fn headers_match(layout: Layout, one: &[u8], other: &[u8]) -> bool {
    fn agree<const N: usize>(one: &[u8], other: &[u8], mask: &[u8; N]) -> bool {
        let (one, other) = (&one[..N], &other[..N]);
        (0..N).fold(0, |differences, at| differences | (one[at] ^ other[at]) & mask[at]) == 0
    }

    let (ip, transport) = (layout.ip.start, layout.ip.transport);
    let options = transport + TCP_SHARED.len()..layout.payload;
    let ip_matches = match layout.ip.version {
        IpVersion::V4 => agree(&one[ip..], &other[ip..], &IPV4_SHARED),
        IpVersion::V6 => agree(&one[ip..], &other[ip..], &IPV6_SHARED),
    };
    ip_matches
        && agree(&one[transport..], &other[transport..], &TCP_SHARED)
        && one[..ip] == other[..ip]
        && one[options.clone()] == other[options]
}

/// What sets a segment apart from the others of its flow.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) sequence: u32,
    pub(crate) payload_len: u16,
    /// Zero in IPv6, which counts as a fixed ID.
    pub(crate) id: u16,
    may_fix_id: bool,
    flags: u8,
    pub(crate) checksum: Checksum,
}

impl Segment {
    /// `None` unless the headers allow merging. The payload is not checked yet.
    #[inline]
    pub(crate) fn inspect<F: FrameSource + ?Sized>(
        frame: &F,
        layout: Layout,
        offload: Offload,
    ) -> Option<Self> {
        let (head, ip) = (frame.head(), layout.ip);
        let (end, flags) = (ip.end(head), layout.flags(head));
        let plain_data = offload.gso.is_none()
            && ip.start <= MAX_LINK_HEADER_LEN
            && !ip.has_options()
            && frame.total_len() <= MAX_LEN
            && (layout.payload + 1..=frame.total_len()).contains(&end)
            && flags & !(tcp::PSH | tcp::ECE | tcp::CWR) == tcp::ACK;
        let headers_intact = || {
            (ip.version == IpVersion::V6 || sum(0, &head[ip.start..ip.transport]) == INTACT)
                && match offload.checksum {
                    // Anything else would finish as a bad checksum.
                    Checksum::Partial { start, offset } => {
                        (start.into(), offset.into(), end)
                            == (ip.transport, tcp::CHECKSUM, frame.total_len())
                            && read_u16(head, ip.transport + tcp::CHECKSUM)
                                == layout.pseudo_sum(head, end)
                    }
                    Checksum::Unverified | Checksum::Valid => true,
                }
        };
        let is_v4 = ip.version == IpVersion::V4;
        (plain_data && headers_intact()).then(|| Self {
            sequence: layout.sequence(head),
            payload_len: (end - layout.payload) as u16,
            id: if is_v4 { read_u16(head, ip.start + ipv4::ID) } else { 0 },
            may_fix_id: !is_v4 || head[ip.start + ipv4::FLAGS] & ipv4::DONT_FRAGMENT != 0,
            flags,
            checksum: offload.checksum,
        })
    }

    /// As the segment came.
    #[inline]
    pub(crate) fn offload(&self) -> Offload {
        Offload { checksum: self.checksum, gso: None }
    }

    pub(crate) fn is_pushed(&self) -> bool {
        self.flags & tcp::PSH != 0
    }

    /// Only the first segment of a frame can have CWR, and only for a receiver that knows it.
    pub(crate) fn has_cwr(&self) -> bool {
        self.flags & tcp::CWR != 0
    }

    /// Where the payload ends in the frame, and any Ethernet padding begins.
    pub(crate) fn end(&self, layout: Layout) -> usize {
        layout.payload + usize::from(self.payload_len)
    }

    #[inline]
    pub(crate) fn is_unverified(&self) -> bool {
        self.checksum == Checksum::Unverified
    }

    #[inline]
    pub(crate) fn next_sequence(&self) -> u32 {
        self.sequence.wrapping_add(self.payload_len.into())
    }

    /// `frame` must be the private copy that is merged.
    #[inline]
    pub(crate) fn is_intact(&self, layout: Layout, frame: &[u8]) -> bool {
        !self.is_unverified()
            || self.adds_up(layout, frame, sum(0, &frame[layout.payload..self.end(layout)]))
    }

    /// Whether the checksum is right for a payload with this sum.
    #[inline(always)]
    pub(crate) fn adds_up(&self, layout: Layout, head: &[u8], payload_sum: u16) -> bool {
        let seed = add(layout.pseudo_sum(head, self.end(layout)), payload_sum);
        sum(seed, &head[layout.ip.transport..layout.payload]) == INTACT
    }
}

/// Consecutive segments that become one frame.
pub(crate) struct Run {
    first: Segment,
    last: Segment,
    pub(crate) count: u16,
}

impl Run {
    pub(crate) fn new(first: Segment) -> Self {
        Self { first, last: first, count: 1 }
    }

    /// Appends `next` if it continues the run, and returns whether it did.
    #[inline]
    pub(crate) fn extend(&mut self, next: Segment) -> bool {
        let continues = self.is_continued_by(next);
        if continues {
            self.push(next);
        }
        continues
    }

    #[inline(always)]
    pub(crate) fn is_continued_by(&self, next: Segment) -> bool {
        let Self { first, last, count } = self;
        // As in Linux's GRO, IDs count up, or all stay the same where DF makes them meaningless.
        let (before, after) = (last.id.wrapping_sub(first.id), next.id.wrapping_sub(first.id));
        next.sequence == last.next_sequence()
            && next.payload_len <= first.payload_len
            && !self.has_ended()
            && !next.has_cwr()
            && (before == count - 1 && after == *count || before | after == 0 && first.may_fix_id)
    }

    /// `next` must continue the run.
    #[inline(always)]
    pub(crate) fn push(&mut self, next: Segment) {
        self.last = next;
        self.count += 1;
    }

    /// Appends `count` segments that are like the last, and follow it.
    #[inline]
    pub(crate) fn repeat(&mut self, count: u16, id_step: u16) {
        let len = u32::from(count) * u32::from(self.last.payload_len);
        self.last.sequence = self.last.sequence.wrapping_add(len);
        self.last.id = self.last.id.wrapping_add(count * id_step);
        self.count += count;
    }

    /// By how much the IDs count up. After a single segment, that is a guess.
    #[inline]
    pub(crate) fn id_step(&self, version: IpVersion) -> u16 {
        u16::from(version == IpVersion::V4 && (self.count == 1 || self.last.id != self.first.id))
    }

    /// The last segment is pushed or short, so the sender has no more to add.
    #[inline(always)]
    pub(crate) fn has_ended(&self) -> bool {
        self.last.is_pushed() || self.last.payload_len != self.first.payload_len
    }

    /// The payload of each segment but the last.
    #[inline(always)]
    pub(crate) fn segment_len(&self) -> usize {
        self.first.payload_len.into()
    }

    pub(crate) fn next_sequence(&self) -> u32 {
        self.last.next_sequence()
    }

    /// Makes the first segment's headers those of the whole run.
    pub(crate) fn finish(&self, layout: Layout, headers: &mut [u8]) -> Offload {
        let Self { first, last, count } = *self;
        let Some(size) = NonZeroU16::new(first.payload_len).filter(|_| count > 1) else {
            return first.offload();
        };
        let transport = layout.ip.transport;
        headers[transport + tcp::FLAGS] |= last.flags & tcp::PSH;
        let end = last.end(layout) + usize::from((count - 1) * size.get());
        layout.fit_headers(headers, end, layout.pseudo_sum(headers, end));
        Offload {
            checksum: Checksum::Partial { start: transport as u16, offset: tcp::CHECKSUM as u16 },
            gso: Some(Gso {
                kind: GsoKind::Tcp(layout.ip.version),
                size,
                header_len: layout.payload as u16,
                ecn: first.has_cwr(),
            }),
        }
    }
}
