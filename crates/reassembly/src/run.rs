//! A run of consecutive segments of one flow, and the rules for what may join it.
//!
//! The rules keep one promise: cutting the merged frame at its segment size gives back the segments
//! that came in.

use std::num::NonZeroU16;
use std::ops::Range;

use crate::checksum::{INTACT, sum};
use crate::packet::{Tcp, ipv4, ipv6, read_u16, tcp};
use crate::{Checksum, FrameSource, Gso, IpVersion, Offload};

/// The longest merged frame. It fits IP's length fields, and any driver's largest buffer.
pub(crate) const MAX_LEN: usize = 65535;
const MAX_SEGMENTS: u16 = 64;

/// A segment whose headers allow merging. Its payload is not checked yet.
pub(crate) struct Candidate<'a, F: ?Sized> {
    frame: &'a F,
    layout: Tcp,
    checksum: Checksum,
    /// Where the payload ends, and any Ethernet padding begins.
    end: usize,
}

impl<'a, F: FrameSource + ?Sized> Candidate<'a, F> {
    pub(crate) fn new(frame: &'a F, layout: Tcp, offload: Offload) -> Option<Self> {
        let (head, ip) = (frame.head(), layout.ip);
        let end = ip.end(head);
        let plain_data = offload.gso.is_none()
            && !ip.has_options()
            && (layout.payload + 1..=frame.total_len().min(MAX_LEN)).contains(&end)
            && layout.flags(head) & !(tcp::PSH | tcp::ECE) == tcp::ACK;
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
        (plain_data && headers_intact()).then_some(Self {
            frame,
            layout,
            checksum: offload.checksum,
            end,
        })
    }

    fn payload_len(&self) -> usize {
        self.end - self.layout.payload
    }

    fn is_pushed(&self) -> bool {
        self.layout.flags(self.frame.head()) & tcp::PSH != 0
    }

    /// Whether the sender may have more to send at once. A padded frame is too short for that.
    pub(crate) fn is_worth_holding(&self) -> bool {
        !self.is_pushed() && self.end == self.frame.total_len()
    }

    /// Copies the payload to the start of `room`, and returns whether the copy is intact.
    fn copy_payload(&self, room: &mut [u8]) -> bool {
        let (head, layout) = (self.frame.head(), self.layout);
        let payload = &mut room[..self.payload_len()];
        self.frame.copy_out(layout.payload, payload);
        self.checksum != Checksum::Unverified || {
            let headers =
                sum(layout.pseudo_sum(head, self.end), &head[layout.ip.transport..layout.payload]);
            sum(headers, payload) == INTACT
        }
    }
}

/// Describes a buffer that holds the first segment whole, and then the others' payloads.
pub(crate) struct Run {
    layout: Tcp,
    /// The first segment's, which leaves unchanged if it stays alone.
    checksum: Checksum,
    segment_size: usize,
    pub(crate) segments: u16,
    len: usize,
    /// The last segment's IPv4 ID, less the first's.
    id_advance: u16,
    /// No further segment can join.
    pub(crate) closed: bool,
}

impl Run {
    /// `None` if the segment's checksum is bad.
    pub(crate) fn start<F: FrameSource + ?Sized>(
        first: &Candidate<'_, F>,
        buffer: &mut [u8],
    ) -> Option<Self> {
        let (headers, room) = buffer.split_at_mut(first.layout.payload);
        headers.copy_from_slice(&first.frame.head()[..headers.len()]);
        first.copy_payload(room).then(|| Self {
            layout: first.layout,
            checksum: first.checksum,
            segment_size: first.payload_len(),
            segments: 1,
            len: first.end,
            id_advance: 0,
            closed: false,
        })
    }

    /// Appends `next` if it continues the run, and returns whether it did.
    pub(crate) fn extend<F: FrameSource + ?Sized>(
        &mut self,
        next: &Candidate<'_, F>,
        buffer: &mut [u8],
    ) -> bool {
        let (head, layout) = (next.frame.head(), self.layout);
        let held_bytes = (self.len - layout.payload) as u32;
        let continues = next.layout == layout
            && next.payload_len() <= self.segment_size
            && self.len + next.payload_len() <= MAX_LEN
            && layout.sequence(head) == layout.sequence(buffer).wrapping_add(held_bytes)
            && self.headers_match(buffer, head);
        let Some(id_advance) = continues.then(|| self.id_advance_to(buffer, head)).flatten() else {
            return false;
        };
        if !next.copy_payload(&mut buffer[self.len..]) {
            return false;
        }
        buffer[layout.ip.transport + tcp::FLAGS] = layout.flags(head);
        self.id_advance = id_advance;
        self.len += next.payload_len();
        self.segments += 1;
        self.closed = next.is_pushed()
            || next.payload_len() < self.segment_size
            || self.segments == MAX_SEGMENTS
            || self.len + self.segment_size > MAX_LEN;
        true
    }

    /// Compares every field but the lengths, the checksums, the ID, the sequence number and PSH.
    fn headers_match(&self, held: &[u8], next: &[u8]) -> bool {
        let (ip, transport) = (self.layout.ip.start, self.layout.ip.transport);
        let same = |range: Range<usize>| held[range.clone()] == next[range];
        let ip_matches = match self.layout.ip.version {
            IpVersion::V4 => {
                same(0..ip + ipv4::TOTAL_LEN) && same(ip + ipv4::FLAGS..ip + ipv4::CHECKSUM)
            }
            IpVersion::V6 => {
                same(0..ip + ipv6::PAYLOAD_LEN)
                    && same(ip + ipv6::NEXT_HEADER..ip + ipv6::NEXT_HEADER + 2)
            }
        };
        ip_matches
            && same(transport + tcp::ACKNOWLEDGEMENT..transport + tcp::FLAGS)
            && self.layout.flags(held) == self.layout.flags(next) & !tcp::PSH
            && same(transport + tcp::WINDOW..transport + tcp::CHECKSUM)
            && same(transport + tcp::URGENT..self.layout.payload)
    }

    /// As in Linux's GRO, IPv4 IDs count up, or all stay the same where DF makes them meaningless.
    fn id_advance_to(&self, held: &[u8], next: &[u8]) -> Option<u16> {
        let ip = self.layout.ip;
        if ip.version == IpVersion::V6 {
            return Some(0);
        }
        let advance =
            read_u16(next, ip.start + ipv4::ID).wrapping_sub(read_u16(held, ip.start + ipv4::ID));
        let counting = advance == self.segments && self.id_advance == self.segments - 1;
        let fixed = advance == 0
            && self.id_advance == 0
            && held[ip.start + ipv4::FLAGS] & ipv4::DONT_FRAGMENT != 0;
        (counting || fixed).then_some(advance)
    }

    /// Turns the buffer into the frame to deliver.
    pub(crate) fn finish<'b>(&self, buffer: &'b mut [u8]) -> (Offload, &'b [u8]) {
        let frame = &mut buffer[..self.len];
        let Some(size) = NonZeroU16::new(self.segment_size as u16).filter(|_| self.segments > 1)
        else {
            return (Offload { checksum: self.checksum, gso: None }, frame);
        };
        self.layout.fit_headers(frame);
        let offload = Offload {
            checksum: Checksum::Partial {
                start: self.layout.ip.transport as u16,
                offset: tcp::CHECKSUM as u16,
            },
            gso: Some(Gso {
                version: self.layout.ip.version,
                size,
                header_len: self.layout.payload as u16,
                ecn: false,
            }),
        };
        (offload, frame)
    }
}
