//! Cuts a large TCP or UDP frame into segments, for a receiver that cannot take it whole.

use std::ops::Range;

use gangway_packet::checksum::{finish_checksum, sum};
use gangway_packet::fields::{ipv4, read_u16, tcp, write_u16};
use gangway_packet::{Checksum, Gso, GsoKind, IpVersion, Layout, Packet};

/// Each segment repeats the headers, so long ones would multiply a sender's bytes.
const MAX_REPEATED_LEN: usize = 512 << 10;

/// The frame is not what its header says, or cannot be cut up.
#[derive(Debug, PartialEq, Eq)]
pub struct Uncuttable;

/// Passes `emit` each segment, with its checksums complete. `frame` is left garbled.
///
/// # Errors
///
/// Nothing has been emitted if the frame's headers do not lead to its transport, or contradict
/// `checksum` or `gso`.
pub fn segment(
    frame: &mut [u8],
    checksum: Checksum,
    gso: Gso,
    mut emit: impl FnMut(&[u8]),
) -> Result<(), Uncuttable> {
    let mut cutter = Cutter::new(frame, checksum, gso)?;
    while let Some(range) = cutter.next(frame) {
        emit(&frame[range]);
    }
    Ok(())
}

/// Cuts one frame up in place, a segment at a time.
pub struct Cutter {
    layout: Layout,
    size: usize,
    address_sum: u16,
    /// The sequence number and the flags.
    tcp_fields: Option<(u32, u8)>,
    /// Where the next segment's payload starts in that of the frame. `None` after the last.
    offset: Option<usize>,
}

impl Cutter {
    /// # Errors
    ///
    /// As for [`segment`].
    pub fn new(frame: &[u8], checksum: Checksum, gso: Gso) -> Result<Self, Uncuttable> {
        let layout = match (Packet::parse_declared_ip(frame), gso.kind) {
            (Packet::Tcp(layout), GsoKind::Tcp(_)) | (Packet::Udp(layout), GsoKind::Udp) => layout,
            _ => return Err(Uncuttable),
        };
        let (header_len, size) = (layout.payload, usize::from(gso.size.get()));
        let payload_len = frame.len() - header_len;
        if layout.ip.transport > u16::MAX.into()
            || header_len * payload_len.div_ceil(size) > MAX_REPEATED_LEN
            || header_len + size.min(payload_len) - layout.ip.start > u16::MAX.into()
        {
            return Err(Uncuttable);
        }
        let address_sum = address_sum(frame, layout, checksum).ok_or(Uncuttable)?;
        let tcp_fields =
            (gso.kind != GsoKind::Udp).then(|| (layout.sequence(frame), layout.flags(frame)));
        Ok(Self { layout, size, address_sum, tcp_fields, offset: Some(0) })
    }

    /// Makes the next segment within `frame`, which nothing else may have changed, and returns where.
    #[inline]
    pub fn next(&mut self, frame: &mut [u8]) -> Option<Range<usize>> {
        let Self { layout, size, address_sum, tcp_fields, .. } = *self;
        let (offset, header_len, transport) = (self.offset?, layout.payload, layout.ip.transport);
        let payload_len = frame.len() - header_len;
        let end = payload_len.min(offset + size);
        self.offset = (end < payload_len).then_some(end);
        if offset > 0 {
            // The headers slide up to their payload, over bytes that have been emitted.
            frame.copy_within(offset - size..offset - size + header_len, offset);
        }
        let segment = &mut frame[offset..header_len + end];
        if offset > 0 && layout.ip.version == IpVersion::V4 {
            let id = layout.ip.start + ipv4::ID;
            write_u16(segment, id, read_u16(segment, id).wrapping_add(1));
        }
        if let Some((sequence, flags)) = tcp_fields {
            let only_first = if offset == 0 { 0 } else { tcp::CWR };
            let only_last = if end == payload_len { 0 } else { tcp::FIN | tcp::PSH };
            segment[transport + tcp::FLAGS] = flags & !(only_first | only_last);
            segment[transport + tcp::SEQUENCE..][..4]
                .copy_from_slice(&sequence.wrapping_add(offset as u32).to_be_bytes());
        }
        let transport_len = (segment.len() - transport) as u16;
        layout.fit_headers(segment, segment.len(), sum(address_sum, &transport_len.to_be_bytes()));
        finish_checksum(segment, transport as u16, layout.checksum_offset() as u16);
        Some(offset..header_len + end)
    }
}

/// The sum of the pseudo-header without its length.
fn address_sum(frame: &[u8], layout: Layout, checksum: Checksum) -> Option<u16> {
    let (transport, field) = (layout.ip.transport, layout.checksum_offset());
    match checksum {
        // The sender means a transport in a tunnel, whose own lengths we cannot find.
        Checksum::Partial { start, offset }
            if (start.into(), offset.into()) != (transport, field) =>
        {
            None
        }
        _ if !layout.ip.has_options() => Some(layout.pseudo_sum(frame, transport)),
        // Only the sender's partial sum is sure to have the final destination in it.
        Checksum::Partial { .. } => {
            let minus_len = !((frame.len() - transport) as u32);
            Some(sum(read_u16(frame, transport + field), &minus_len.to_be_bytes()))
        }
        Checksum::Unverified | Checksum::Valid => None,
    }
}
