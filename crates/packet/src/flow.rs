//! Which flow a frame belongs to.

use etherparse::{EtherType, IpNumber};

use crate::ethernet::{FIRST_TAG, HEADER_LEN, Tags};
use crate::fields::{ipv4, ipv6, read_u16, tcp};
use crate::layout::Ip;

/// A number that is the same for all frames of a flow.
pub fn flow_hash(frame: &[u8]) -> u32 {
    let Some(ip) = Ip::parse(frame) else { return 0 };
    let has_ports = matches!(ip.protocol, IpNumber::TCP | IpNumber::UDP) && !ip.fragment;
    let ports = frame.get(ip.transport..ip.transport + 4).filter(|_| has_ports).unwrap_or_default();
    mix(mix(0, &frame[ip.addresses()]), ports).wrapping_shr(32) as u32
}

/// Fibonacci hashing: each multiplication spreads a word over the high bits.
#[inline(always)]
fn mix(hash: u64, bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().fold(hash, |hash, word| {
        (hash.rotate_left(32) ^ u64::from(u32::from_be_bytes(*word)))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}

/// What a few bytes at fixed places show of a frame with the usual headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Glance {
    /// As [`flow_hash`] gives it.
    pub hash: u32,
    /// It is TCP data, and its sender has not said that it is the last for now.
    pub is_unpushed_data: bool,
}

impl Glance {
    /// The bytes that it takes: up to the end of a TCP header with no options.
    pub const IPV4_LEN: usize = HEADER_LEN + 20 + 20;
    pub const IPV6_LEN: usize = HEADER_LEN + 40 + 20;

    /// The same for a frame that starts with this link header.
    #[inline]
    pub fn len_for(link: &[u8; HEADER_LEN]) -> usize {
        match EtherType(read_u16(link, FIRST_TAG)) {
            EtherType::IPV4 => Self::IPV4_LEN,
            EtherType::IPV6 => Self::IPV6_LEN,
            _ => HEADER_LEN,
        }
    }

    /// `None` if the frame needs the whole parser: for tags, IP options, fragments, or IP that carries
    /// neither TCP nor UDP.
    #[inline(always)]
    pub fn at(head: &[u8]) -> Option<Self> {
        let link = head.first_chunk::<HEADER_LEN>()?;
        let ip = &head[HEADER_LEN..];
        let (protocol, header_len, addresses, transport_len) =
            match EtherType(read_u16(link, FIRST_TAG)) {
                EtherType::IPV4 if head.len() >= Self::IPV4_LEN => {
                    let is_plain = ip[0] == 0x45 && read_u16(ip, ipv4::FLAGS) & ipv4::FRAGMENT == 0;
                    let len = is_plain.then(|| read_u16(ip, ipv4::TOTAL_LEN).wrapping_sub(20))?;
                    (ip[ipv4::PROTOCOL], 20, 12, len)
                }
                EtherType::IPV6 if head.len() >= Self::IPV6_LEN && ip[0] >> 4 == 6 => {
                    (ip[ipv6::NEXT_HEADER], 40, 8, read_u16(ip, ipv6::PAYLOAD_LEN))
                }
                EtherType::IPV4 | EtherType::IPV6 => return None,
                _ => return Tags::parse(link).map(|_| Self { hash: 0, is_unpushed_data: false }),
            };
        let transport = &ip[header_len..];
        let is_unpushed_data = match IpNumber(protocol) {
            IpNumber::UDP => false,
            IpNumber::TCP => {
                transport[tcp::FLAGS] & tcp::PSH == 0
                    && transport_len > u16::from(transport[tcp::DATA_OFFSET] >> 4) * 4
            }
            _ => return None,
        };
        // The ports follow the addresses.
        let hash = mix(0, &ip[addresses..header_len + 4]).wrapping_shr(32) as u32;
        Some(Self { hash, is_unpushed_data })
    }
}
