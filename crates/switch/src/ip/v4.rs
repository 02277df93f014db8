//! The rules for IPv4, ARP and RARP.

use gangway_packet::fields::ipv4;

use super::{IPV4, PORTS_LEN, Subject, TCP, UDP, Verdict, is_dhcp_answer, require};
use crate::refusal::Refusal::{self, IpService, IpSpoofed, IpUnchecked};

pub(super) const HEADER_LEN: usize = 20;
/// The first byte of a header with no options.
pub(super) const PLAIN_START: u8 = 0x45;
pub(super) const SOURCE: usize = 12;
/// The server's port, and the client's.
pub(super) const DHCP: [u16; 2] = [67, 68];
const FRAGMENT_OFFSET: u16 = 0x1fff;

const ICMP: u8 = 1;
const ICMP_HEADER_LEN: usize = 8;
const REDIRECT: u8 = 5;
const ROUTER_ADVERTISEMENT: u8 = 9;

/// Offsets in an ARP message, and its operations.
mod arp {
    pub const OPERATION: usize = 6;
    pub const SENDER_MAC: usize = 8;
    pub const SENDER_IP: usize = 14;
    pub const LEN: usize = 28;

    pub const REQUEST: u16 = 1;
    pub const REPLY: u16 = 2;
    pub const REVERSE_REQUEST: u16 = 3;
}

pub(super) fn check_packet(frame: &Subject<'_>, start: usize) -> Result<Verdict, Refusal> {
    let header: [u8; HEADER_LEN] = frame.bytes(start)?;
    let transport = start + 4 * usize::from(header[0] & 0xf);
    require(header[0] >> 4 == 4 && transport >= start + HEADER_LEN, IpUnchecked)?;
    let (end, fragment) = (
        start + usize::from(frame.word(start + ipv4::TOTAL_LEN)?),
        frame.word(start + ipv4::FLAGS)?,
    );
    let source = frame.bytes(start + SOURCE)?;
    let (mut is_allowed, mut verdict) = (frame.filter.has_v4(source), Verdict::up_to(transport));

    // A later fragment starts at least eight bytes in, and so cannot replace what the first showed.
    match header[ipv4::PROTOCOL] {
        _ if fragment & FRAGMENT_OFFSET != 0 => {}
        UDP => {
            let (ports, [server, client]) = (frame.ports(transport, end)?, DHCP);
            require(!is_dhcp_answer(ports, DHCP), IpService)?;
            is_allowed |= source == [0; 4] && ports == [client, server];
            verdict.checked += PORTS_LEN;
        }
        ICMP => {
            require(transport + ICMP_HEADER_LEN <= end, IpUnchecked)?;
            require(
                !matches!(frame.bytes(transport)?, [REDIRECT | ROUTER_ADVERTISEMENT]),
                IpService,
            )?;
            verdict.checked += 1;
        }
        _ => {}
    }
    require(is_allowed, IpSpoofed)?;
    verdict.may_be_cut =
        matches!(header[ipv4::PROTOCOL], TCP | UDP) && fragment & ipv4::FRAGMENT == 0;
    Ok(verdict)
}

/// Returns the operation and the sender's IP address, of a message whose sender has one of the port's
/// MAC addresses.
fn read_arp(frame: &Subject<'_>, start: usize) -> Result<(u16, [u8; 4]), Refusal> {
    let [ip_high, ip_low] = IPV4.to_be_bytes();
    // Ethernet and IPv4, with the lengths of their addresses.
    require(frame.bytes(start)? == [0, 1, ip_high, ip_low, 6, 4], IpUnchecked)?;
    frame.require_own_mac(start + arp::SENDER_MAC)?;
    Ok((frame.word(start + arp::OPERATION)?, frame.bytes(start + arp::SENDER_IP)?))
}

pub(super) fn check_arp(frame: &Subject<'_>, start: usize) -> Result<Verdict, Refusal> {
    match read_arp(frame, start)? {
        // A probe, which asks whether an address is free.
        (arp::REQUEST, [0, 0, 0, 0]) => {}
        (arp::REQUEST | arp::REPLY, sender) => require(frame.filter.has_v4(sender), IpSpoofed)?,
        _ => return Err(IpUnchecked),
    }
    Ok(Verdict::up_to(start + arp::LEN))
}

/// A VMM sends such a request for a guest that has migrated.
pub(super) fn check_rarp(frame: &Subject<'_>, start: usize) -> Result<Verdict, Refusal> {
    let (operation, sender) = read_arp(frame, start)?;
    require(operation == arp::REVERSE_REQUEST, IpService)?;
    require(sender == [0; 4] || frame.filter.has_v4(sender), IpSpoofed)?;
    Ok(Verdict::up_to(start + arp::LEN))
}
