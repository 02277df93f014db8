//! Finds the headers of an Ethernet frame, and rewrites those of a TCP or UDP segment.

use std::ops::Range;

use etherparse::{EtherType, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, TcpHeaderSlice};

use crate::IpVersion;
use crate::checksum::sum;
use crate::ethernet::Tags;
use crate::fields::{ipv4, ipv6, read_u16, read_u32, tcp, udp, write_u16};

const MPLS: [u16; 2] = [0x8847, 0x8848];
const MPLS_LABEL_LEN: usize = 4;
const IPV6_HEADER_LEN: usize = 40;

/// Where an IP packet's parts lie in its frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ip {
    pub version: IpVersion,
    pub start: usize,
    /// Past any options and skippable extension headers.
    pub transport: usize,
    pub(crate) protocol: IpNumber,
    pub(crate) fragment: bool,
}

/// Where a TCP segment's or UDP datagram's parts lie in its frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub ip: Ip,
    pub payload: usize,
}

pub enum Packet {
    Tcp(Layout),
    Udp(Layout),
    /// May belong to a TCP flow, but we cannot tell which.
    Obscure,
    Other,
}

impl Ip {
    #[inline]
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let Tags { ether_type, len, .. } = Tags::parse(frame)?;
        match EtherType(ether_type) {
            EtherType::IPV4 => Self::parse_v4(frame, len),
            EtherType::IPV6 => Self::parse_v6(frame, len),
            _ => None,
        }
    }

    /// Nothing names the protocol behind a stack of labels, so IP's own version has to.
    fn parse_behind_labels(frame: &[u8]) -> Option<Self> {
        let link = Tags::parse(frame).filter(|link| MPLS.contains(&link.ether_type))?;
        let is_last = |label: &[u8; MPLS_LABEL_LEN]| label[2] & 1 != 0;
        let labels = 1 + frame[link.len..].as_chunks().0.iter().position(is_last)?;
        let start = link.len + labels * MPLS_LABEL_LEN;
        Self::parse_v4(frame, start).or_else(|| Self::parse_v6(frame, start))
    }

    #[inline]
    fn parse_v4(frame: &[u8], start: usize) -> Option<Self> {
        let header = Ipv4HeaderSlice::from_slice(&frame[start..]).ok()?;
        Some(Self {
            version: IpVersion::V4,
            start,
            transport: start + header.slice().len(),
            protocol: header.protocol(),
            fragment: header.is_fragmenting_payload(),
        })
    }

    #[inline]
    fn parse_v6(frame: &[u8], start: usize) -> Option<Self> {
        let mut protocol = Ipv6HeaderSlice::from_slice(&frame[start..]).ok()?.next_header();
        let mut transport = start + IPV6_HEADER_LEN;
        // Every segment can have a copy of these.
        while let IpNumber::IPV6_HEADER_HOP_BY_HOP
        | IpNumber::IPV6_ROUTE_HEADER
        | IpNumber::IPV6_DESTINATION_OPTIONS = protocol
            && let Some(&[next, len, ..]) = frame.get(transport..)
        {
            protocol = IpNumber(next);
            transport += 8 * (usize::from(len) + 1);
        }
        Some(Self { version: IpVersion::V6, start, transport, protocol, fragment: false })
    }

    /// The source and destination addresses.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        match self.version {
            IpVersion::V4 => self.start + 12..self.start + 20,
            IpVersion::V6 => self.start + 8..self.start + IPV6_HEADER_LEN,
        }
    }

    #[inline]
    pub fn has_options(&self) -> bool {
        self.transport != self.addresses().end
    }

    /// Where the packet says that it ends. Anything after that is padding.
    #[inline]
    pub fn end(&self, frame: &[u8]) -> usize {
        match self.version {
            IpVersion::V4 => {
                self.start + usize::from(read_u16(frame, self.start + ipv4::TOTAL_LEN))
            }
            IpVersion::V6 => {
                self.addresses().end + usize::from(read_u16(frame, self.start + ipv6::PAYLOAD_LEN))
            }
        }
    }
}

impl Packet {
    /// `frame` need only hold the headers.
    #[inline]
    pub fn parse(frame: &[u8]) -> Self {
        Ip::parse(frame).map_or(Self::Other, |ip| Self::parse_transport(frame, ip))
    }

    /// Like `parse`, but also looks behind MPLS labels, for a frame whose sender says that it is IP.
    pub fn parse_declared_ip(frame: &[u8]) -> Self {
        let ip = Ip::parse(frame).or_else(|| Ip::parse_behind_labels(frame));
        ip.map_or(Self::Other, |ip| Self::parse_transport(frame, ip))
    }

    #[inline]
    fn parse_transport(frame: &[u8], ip: Ip) -> Self {
        if ip.protocol == IpNumber::UDP
            && !ip.fragment
            && ip.transport + udp::PAYLOAD <= frame.len()
        {
            return Self::Udp(Layout { ip, payload: ip.transport + udp::PAYLOAD });
        }
        if ip.protocol != IpNumber::TCP {
            let hides_protocol = ip.protocol.is_ipv6_ext_header_value()
                && ip.protocol != IpNumber::ENCAPSULATING_SECURITY_PAYLOAD;
            return if hides_protocol { Self::Obscure } else { Self::Other };
        }
        match frame.get(ip.transport..).map(TcpHeaderSlice::from_slice) {
            Some(Ok(header)) if !ip.fragment => {
                Self::Tcp(Layout { ip, payload: ip.transport + header.slice().len() })
            }
            _ => Self::Obscure,
        }
    }
}

impl Layout {
    #[inline]
    pub fn ports(&self, frame: &[u8]) -> u32 {
        read_u32(frame, self.ip.transport)
    }

    #[inline]
    pub fn checksum_offset(&self) -> usize {
        if self.ip.protocol == IpNumber::TCP { tcp::CHECKSUM } else { udp::CHECKSUM }
    }

    /// For TCP only, as is `sequence`.
    #[inline]
    pub fn flags(&self, frame: &[u8]) -> u8 {
        frame[self.ip.transport + tcp::FLAGS]
    }

    #[inline]
    pub fn sequence(&self, frame: &[u8]) -> u32 {
        read_u32(frame, self.ip.transport + tcp::SEQUENCE)
    }

    /// The sum of the pseudo-header, for a segment that ends at `end`. It is right only without IP
    /// options, since a source route or a home address can replace one of the addresses.
    #[inline]
    pub fn pseudo_sum(&self, frame: &[u8], end: usize) -> u16 {
        let [high, low] = ((end - self.ip.transport) as u16).to_be_bytes();
        sum(sum(0, &frame[self.ip.addresses()]), &[0, self.ip.protocol.0, high, low])
    }

    /// Makes the headers fit a frame that ends at `end`, and leaves `pseudo_sum` as the transport's
    /// partial checksum.
    pub fn fit_headers(&self, frame: &mut [u8], end: usize, pseudo_sum: u16) {
        let Ip { start, transport, .. } = self.ip;
        match self.ip.version {
            IpVersion::V4 => {
                write_u16(frame, start + ipv4::TOTAL_LEN, (end - start) as u16);
                write_u16(frame, start + ipv4::CHECKSUM, 0);
                write_u16(frame, start + ipv4::CHECKSUM, !sum(0, &frame[start..transport]));
            }
            IpVersion::V6 => {
                write_u16(frame, start + ipv6::PAYLOAD_LEN, (end - start - IPV6_HEADER_LEN) as u16)
            }
        }
        if self.ip.protocol == IpNumber::UDP {
            write_u16(frame, transport + udp::LEN, (end - transport) as u16);
        }
        write_u16(frame, transport + self.checksum_offset(), pseudo_sum);
    }
}
