//! The header that precedes each frame on a ring or a TAP (virtio 1.2, section 5.1.6).

use std::num::NonZeroU16;

use gangway_packet::ethernet;
use gangway_packet::{Capabilities, Checksum, Gso, GsoKind, IpVersion, Offload};
use gangway_session::Features;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_ECN, VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_GUEST_USO4, VIRTIO_NET_F_GUEST_USO6,
    VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_HOST_USO,
    VIRTIO_NET_HDR_F_DATA_VALID, VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_ECN,
    VIRTIO_NET_HDR_GSO_NONE, VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6,
    VIRTIO_NET_HDR_GSO_UDP_L4,
};

pub(crate) const HEADER_LEN: usize = 12;
/// Bounds the work of cutting one frame up. Linux's smallest segments stay below it.
const MAX_SEGMENTS: usize = 2048;

/// The features for checksums, TSO4, TSO6, ECN, USO4 and USO6, in each direction.
pub(crate) const SEND_FEATURES: [u32; 6] = [
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_HOST_ECN,
    VIRTIO_NET_F_HOST_USO,
    VIRTIO_NET_F_HOST_USO,
];
pub(crate) const RECEIVE_FEATURES: [u32; 6] = [
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_GUEST_ECN,
    VIRTIO_NET_F_GUEST_USO4,
    VIRTIO_NET_F_GUEST_USO6,
];

pub(crate) fn capabilities(negotiated: Features, direction: [u32; 6]) -> Capabilities {
    let [checksum, tso4, tso6, ecn, uso4, uso6] = direction.map(|bit| negotiated.has(bit));
    // The header of a large UDP frame does not say which version of IP it is.
    Capabilities { checksum, tso4, tso6, ecn, uso: uso4 && uso6 }
}

/// Whether the header at the start of `bytes` claims a frame of several segments.
#[inline]
pub(crate) fn is_large(bytes: &[u8]) -> bool {
    bytes.get(1).is_some_and(|&gso_type| u32::from(gso_type) != VIRTIO_NET_HDR_GSO_NONE)
}

/// Returns `None` unless the header makes sense for a frame of `len` bytes.
#[inline(always)]
pub(crate) fn decode(header: &[u8; HEADER_LEN], len: usize) -> Option<Offload> {
    let [flags, gso_type] = [header[0], header[1]].map(u32::from);
    let word = |at: usize| u16::from_le_bytes([header[at], header[at + 1]]);

    let checksum = if flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
        let (start, offset) = (word(6), word(8));
        // A sender could otherwise rewrite its addresses after we have checked them. The switch does
        // the same for any tags, and sees every frame that has some.
        if usize::from(start) < ethernet::HEADER_LEN
            || usize::from(start) + usize::from(offset) + 2 > len
        {
            return None;
        }
        Checksum::Partial { start, offset }
    } else if flags & VIRTIO_NET_HDR_F_DATA_VALID != 0 {
        Checksum::Valid
    } else {
        Checksum::Unverified
    };

    let kind = match gso_type & !VIRTIO_NET_HDR_GSO_ECN {
        VIRTIO_NET_HDR_GSO_NONE => return Some(Offload { checksum, gso: None }),
        VIRTIO_NET_HDR_GSO_TCPV4 => GsoKind::Tcp(IpVersion::V4),
        VIRTIO_NET_HDR_GSO_TCPV6 => GsoKind::Tcp(IpVersion::V6),
        _ if gso_type == VIRTIO_NET_HDR_GSO_UDP_L4 => GsoKind::Udp,
        _ => return None,
    };
    let gso = Gso {
        kind,
        size: NonZeroU16::new(word(4))
            .filter(|size| len <= MAX_SEGMENTS * usize::from(size.get()))?,
        header_len: usize::from(word(2)).min(len) as u16,
        ecn: gso_type & VIRTIO_NET_HDR_GSO_ECN != 0,
    };
    Some(Offload { checksum, gso: Some(gso) })
}

/// `buffers` is how many receive buffers the frame takes up.
#[inline(always)]
pub(crate) fn encode(offload: &Offload, buffers: u16) -> [u8; HEADER_LEN] {
    let (flags, start, offset) = match offload.checksum {
        Checksum::Unverified => (0, 0, 0),
        Checksum::Valid => (VIRTIO_NET_HDR_F_DATA_VALID, 0, 0),
        Checksum::Partial { start, offset } => (VIRTIO_NET_HDR_F_NEEDS_CSUM, start, offset),
    };
    let (gso_type, header_len, size) =
        offload.gso.as_ref().map_or((VIRTIO_NET_HDR_GSO_NONE, 0, 0), |gso| {
            let kind = match gso.kind {
                GsoKind::Tcp(IpVersion::V4) => VIRTIO_NET_HDR_GSO_TCPV4,
                GsoKind::Tcp(IpVersion::V6) => VIRTIO_NET_HDR_GSO_TCPV6,
                GsoKind::Udp => VIRTIO_NET_HDR_GSO_UDP_L4,
            };
            (
                kind | if gso.ecn { VIRTIO_NET_HDR_GSO_ECN } else { 0 },
                gso.header_len,
                gso.size.get(),
            )
        });
    // Put together in registers, since a wide load of narrow stores would stall.
    let words = [(gso_type << 8 | flags) as u16, header_len, size, start, offset, buffers];
    let joined = words.into_iter().rfold(0, |joined: u128, word| joined << 16 | u128::from(word));
    let mut header = [0; HEADER_LEN];
    header.copy_from_slice(&joined.to_le_bytes()[..HEADER_LEN]);
    header
}
