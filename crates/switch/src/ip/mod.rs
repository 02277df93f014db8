//! Keeps a port to its own IP addresses. docs/filters.md gives the rules.
//!
//! Only a frame's head is private, so whatever the verdict rests on must lie there. It must also lie
//! before the checksum that the sender has left to be filled in, which may be anywhere.

#[cfg(test)]
mod tests;
mod v4;
mod v6;

use std::net::IpAddr;
use std::str::FromStr;

use gangway_packet::ethernet::{FIRST_TAG, HEADER_LEN, Tags};
use gangway_packet::fields::{ipv4, ipv6, read_u16, udp};
use gangway_packet::{Checksum, MacAddress, Offload};
use ipnet::IpNet;

use crate::refusal::Refusal;

const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;
const RARP: u16 = 0x8035;
const IPV6: u16 = 0x86dd;
/// LACP, 802.1X and LLDP.
const LINK_CONTROL_TYPES: [u16; 3] = [0x8809, 0x888e, 0x88cc];
/// In place of an EtherType, a length. The LLC header that follows names STP by this byte.
const MAX_LENGTH: u16 = 1500;
const STP: u8 = 0x42;

const TCP: u8 = 6;
const UDP: u8 = 17;
const PORTS_LEN: usize = 4;

/// An address, or all that begin alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix(IpNet);

impl FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let net = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse());
        let net =
            net.map_err(|_| "expected an address like 192.0.2.7, or a prefix like 2001:db8::/64")?;
        if net != net.trunc() {
            let (address, all) = (net.addr(), net.trunc());
            return Err(format!("write {address} for that one address, or {all} for all of them"));
        }
        Ok(Self(net))
    }
}

#[derive(Debug, PartialEq)]
pub struct IpFilter {
    /// Each with its mask.
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
    /// With none, a frame's own source stands in.
    macs: Vec<MacAddress>,
}

/// How far a frame has been looked at, in offsets from its start.
struct Verdict {
    /// A checksum may cover nothing before this.
    transport: usize,
    /// Nor may it be written before this, unless at `own_checksum`.
    checked: usize,
    own_checksum: Option<usize>,
    /// It is TCP or UDP, and no fragment.
    may_be_cut: bool,
}

impl Verdict {
    fn up_to(end: usize) -> Self {
        Self { transport: end, checked: end, own_checksum: None, may_be_cut: false }
    }

    #[inline(always)]
    fn allows(&self, checksum: Checksum) -> bool {
        let Checksum::Partial { start, offset } = checksum else { return true };
        let field = usize::from(start) + usize::from(offset);
        usize::from(start) >= self.transport
            && (field >= self.checked || Some(field) == self.own_checksum)
    }
}

/// The frame under the filter.
struct Subject<'a> {
    filter: &'a IpFilter,
    head: &'a [u8],
    source: MacAddress,
}

impl Subject<'_> {
    fn bytes<const N: usize>(&self, at: usize) -> Result<[u8; N], Refusal> {
        self.head.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Refusal::IpUnchecked)
    }

    fn word(&self, at: usize) -> Result<u16, Refusal> {
        self.bytes(at).map(u16::from_be_bytes)
    }

    /// The source's and the destination's, of a UDP header that ends within the packet.
    fn ports(&self, transport: usize, end: usize) -> Result<[u16; 2], Refusal> {
        require(transport + udp::PAYLOAD <= end, Refusal::IpUnchecked)?;
        Ok([self.word(transport)?, self.word(transport + 2)?])
    }

    fn macs(&self) -> &[MacAddress] {
        if self.filter.macs.is_empty() {
            std::slice::from_ref(&self.source)
        } else {
            &self.filter.macs
        }
    }

    fn require_own_mac(&self, at: usize) -> Result<(), Refusal> {
        require(self.macs().contains(&MacAddress::new(self.bytes(at)?)), Refusal::IpSpoofed)
    }
}

fn require(condition: bool, otherwise: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Whether these are the ports of a DHCP server's or relay's message, given its own and its client's.
#[inline(always)]
fn is_dhcp_answer([source, destination]: [u16; 2], [server, client]: [u16; 2]) -> bool {
    source == server || destination == client
}

impl IpFilter {
    /// The bytes that [`passes_at_a_glance`](Self::passes_at_a_glance) needs.
    pub const IPV4_GLANCE_LEN: usize = HEADER_LEN + v4::HEADER_LEN + PORTS_LEN;
    pub const IPV6_GLANCE_LEN: usize = HEADER_LEN + v6::HEADER_LEN + PORTS_LEN;

    pub fn new(prefixes: &[Prefix], macs: &[MacAddress]) -> Self {
        let mut filter = Self { v4: Vec::new(), v6: Vec::new(), macs: macs.to_vec() };
        for Prefix(net) in prefixes {
            match net {
                IpNet::V4(net) => filter.v4.push((net.addr().into(), net.netmask().into())),
                IpNet::V6(net) => filter.v6.push((net.addr().into(), net.netmask().into())),
            }
        }
        filter
    }

    #[inline(always)]
    fn has_v4(&self, address: [u8; 4]) -> bool {
        self.v4.iter().any(|&(net, mask)| u32::from_be_bytes(address) & mask == net)
    }

    #[inline(always)]
    fn has_v6(&self, address: [u8; 16]) -> bool {
        self.v6.iter().any(|&(net, mask)| u128::from_be_bytes(address) & mask == net)
    }

    /// A quick test for untagged TCP and UDP with the usual headers. What fails it may still pass
    /// the whole check.
    #[inline(always)]
    pub fn passes_at_a_glance(&self, head: &[u8], checksum: Checksum) -> bool {
        let Some((link, ip)) = head.split_first_chunk::<HEADER_LEN>() else { return false };
        let (protocol, header_len, payload_len, dhcp) = match read_u16(link, FIRST_TAG) {
            IPV4 if head.len() >= Self::IPV4_GLANCE_LEN
                && ip[0] == v4::PLAIN_START
                && read_u16(ip, ipv4::FLAGS) & ipv4::FRAGMENT == 0
                && ip[v4::SOURCE..].first_chunk().is_some_and(|&it| self.has_v4(it)) =>
            {
                let len = read_u16(ip, ipv4::TOTAL_LEN).saturating_sub(v4::HEADER_LEN as u16);
                (ip[ipv4::PROTOCOL], v4::HEADER_LEN, len, v4::DHCP)
            }
            IPV6 if head.len() >= Self::IPV6_GLANCE_LEN
                && ip[0] >> 4 == 6
                && ip[v6::SOURCE..].first_chunk().is_some_and(|&it| self.has_v6(it)) =>
            {
                (ip[ipv6::NEXT_HEADER], v6::HEADER_LEN, read_u16(ip, ipv6::PAYLOAD_LEN), v6::DHCP)
            }
            _ => return false,
        };
        let ports = [read_u16(ip, header_len), read_u16(ip, header_len + 2)];
        let is_harmless = protocol == TCP
            || protocol == UDP
                && usize::from(payload_len) >= udp::PAYLOAD
                && !is_dhcp_answer(ports, dhcp);
        let transport = HEADER_LEN + header_len;
        is_harmless
            && Verdict { checked: transport + PORTS_LEN, ..Verdict::up_to(transport) }
                .allows(checksum)
    }

    pub(crate) fn check(
        &self,
        head: &[u8],
        link: &Tags,
        [destination, source]: [MacAddress; 2],
        offload: &Offload,
    ) -> Result<(), Refusal> {
        let frame = Subject { filter: self, head, source };
        let verdict = match link.ether_type {
            IPV4 => v4::check_packet(&frame, link.len)?,
            IPV6 => v6::check_packet(&frame, link.len)?,
            ARP => v4::check_arp(&frame, link.len)?,
            RARP => v4::check_rarp(&frame, link.len)?,
            // Any other protocol could carry IP that we do not see.
            other => {
                let is_stp = other <= MAX_LENGTH && frame.bytes(link.len)? == [STP];
                let is_control = is_stp || LINK_CONTROL_TYPES.contains(&other);
                require(is_control && destination.is_link_control(), Refusal::IpUnchecked)?;
                Verdict::up_to(link.len + 1)
            }
        };
        let is_sound =
            verdict.allows(offload.checksum) && (verdict.may_be_cut || offload.gso.is_none());
        require(is_sound, Refusal::IpUnchecked)
    }
}
