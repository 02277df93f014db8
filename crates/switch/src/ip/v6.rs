//! The rules for IPv6 and its neighbour discovery (RFC 4861, RFC 6980 and RFC 7113).

use gangway_packet::fields::ipv6;

use super::{PORTS_LEN, Subject, TCP, UDP, Verdict, is_dhcp_answer, require};
use crate::refusal::Refusal::{self, IpService, IpSpoofed, IpUnchecked};

pub(super) const HEADER_LEN: usize = 40;
pub(super) const SOURCE: usize = 8;
/// The server's port, and the client's.
pub(super) const DHCP: [u16; 2] = [547, 546];

/// Values of the next header.
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const ICMP: u8 = 58;
const DESTINATION_OPTIONS: u8 = 60;
/// Mobility, HIP, Shim6 and two for experiments: a receiver may know of a header behind these.
const OBSCURE: [u8; 5] = [135, 139, 140, 253, 254];

const FRAGMENT_HEADER_LEN: usize = 8;
const FRAGMENT_OFFSET: u16 = 0xfff8;
const PAD_ONE: u8 = 0;
/// It replaces the packet's source at the receiver.
const HOME_ADDRESS: u8 = 201;

/// Types of ICMP messages, and offsets in them.
mod icmp {
    pub const LISTENER_REPORTS: [u8; 2] = [131, 143];
    pub const ROUTER_SOLICITATION: u8 = 133;
    pub const NEIGHBOUR_SOLICITATION: u8 = 135;
    pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
    /// Router advertisements, redirects, router renumbering, and inverse discovery.
    pub const FORBIDDEN: [u8; 5] = [134, 137, 138, 141, 142];
    /// The options that give the source's or the target's MAC address.
    pub const MAC_OPTIONS: [u8; 2] = [1, 2];

    pub const CHECKSUM: usize = 2;
    pub const HEADER_LEN: usize = 8;
    pub const TARGET: usize = 8;
}

/// Where the extension headers end.
struct Upper {
    /// `None` in a fragment other than the first.
    protocol: Option<u8>,
    start: usize,
    is_fragment: bool,
}

pub(super) fn check_packet(frame: &Subject<'_>, start: usize) -> Result<Verdict, Refusal> {
    let header: [u8; HEADER_LEN] = frame.bytes(start)?;
    require(header[0] >> 4 == 6, IpUnchecked)?;
    let end = start + HEADER_LEN + usize::from(frame.word(start + ipv6::PAYLOAD_LEN)?);
    let upper = find_upper(frame, header[ipv6::NEXT_HEADER], start + HEADER_LEN)?;
    let source = frame.bytes(start + SOURCE)?;
    let (mut is_allowed, mut verdict) = (is_own(frame, source), Verdict::up_to(upper.start));
    match upper.protocol {
        Some(UDP) => {
            require(!is_dhcp_answer(frame.ports(upper.start, end)?, DHCP), IpService)?;
            verdict.checked += PORTS_LEN;
        }
        Some(ICMP) => {
            require(upper.start + icmp::HEADER_LEN <= end, IpUnchecked)?;
            let (checked, works_unaddressed) = check_icmp(frame, &upper, end, source)?;
            is_allowed |= works_unaddressed && source == [0; 16];
            (verdict.checked, verdict.own_checksum) = (checked, Some(upper.start + icmp::CHECKSUM));
        }
        _ => {}
    }
    require(is_allowed, IpSpoofed)?;
    verdict.may_be_cut = matches!(upper.protocol, Some(TCP | UDP)) && !upper.is_fragment;
    Ok(verdict)
}

fn find_upper(frame: &Subject<'_>, mut protocol: u8, mut start: usize) -> Result<Upper, Refusal> {
    let mut is_fragment = false;
    loop {
        require(!OBSCURE.contains(&protocol), IpUnchecked)?;
        if ![HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS].contains(&protocol)
        {
            return Ok(Upper { protocol: Some(protocol), start, is_fragment });
        }
        // A later fragment could overlap all but the eight bytes that follow a fragment header.
        require(!is_fragment, IpUnchecked)?;
        let [next, len] = frame.bytes(start)?;
        let end = start
            + match protocol {
                FRAGMENT => FRAGMENT_HEADER_LEN,
                AUTHENTICATION => 4 * (usize::from(len) + 2),
                _ => 8 * (usize::from(len) + 1),
            };
        match protocol {
            FRAGMENT if frame.word(start + 2)? & FRAGMENT_OFFSET != 0 => {
                return Ok(Upper { protocol: None, start: end, is_fragment: true });
            }
            FRAGMENT => is_fragment = true,
            DESTINATION_OPTIONS => refuse_home_address(frame, start + 2, end)?,
            _ => {}
        }
        (protocol, start) = (next, end);
    }
}

fn refuse_home_address(frame: &Subject<'_>, mut at: usize, end: usize) -> Result<(), Refusal> {
    while at < end {
        at += match frame.bytes(at)? {
            [HOME_ADDRESS] => return Err(IpSpoofed),
            [PAD_ONE] => 1,
            _ => 2 + usize::from(frame.bytes::<1>(at + 1)?[0]),
        };
    }
    Ok(())
}

/// Returns how far it has looked, and whether a station sends such a message before it has an address.
fn check_icmp(
    frame: &Subject<'_>,
    upper: &Upper,
    end: usize,
    source: [u8; 16],
) -> Result<(usize, bool), Refusal> {
    let [kind] = frame.bytes(upper.start)?;
    require(!icmp::FORBIDDEN.contains(&kind), IpService)?;
    let target = upper.start + icmp::TARGET;
    let options = match kind {
        icmp::ROUTER_SOLICITATION => upper.start + icmp::HEADER_LEN,
        icmp::NEIGHBOUR_SOLICITATION | icmp::NEIGHBOUR_ADVERTISEMENT => {
            // Duplicate address detection is a claim too, for it makes a rival give up.
            let is_claim = kind == icmp::NEIGHBOUR_ADVERTISEMENT || source == [0; 16];
            require(is_own(frame, frame.bytes(target)?) || !is_claim, IpSpoofed)?;
            target + size_of_val(&source)
        }
        _ => return Ok((upper.start + 1, icmp::LISTENER_REPORTS.contains(&kind))),
    };
    require(!upper.is_fragment && options <= end, IpUnchecked)?;
    let mut at = options;
    while at < end {
        let [option, len] = frame.bytes(at)?;
        let gives_mac = icmp::MAC_OPTIONS.contains(&option);
        require(len == 1 || len > 1 && !gives_mac, IpUnchecked)?;
        if gives_mac {
            frame.require_own_mac(at + 2)?;
        }
        at += 8 * usize::from(len);
    }
    Ok((at, kind != icmp::NEIGHBOUR_ADVERTISEMENT))
}

/// One of the port's, or the link-local address that follows from one of its MAC addresses.
fn is_own(frame: &Subject<'_>, address: [u8; 16]) -> bool {
    let link_local = |[a, b, c, d, e, f]: [u8; 6]| {
        [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]
    };
    frame.filter.has_v6(address)
        || frame.macs().iter().any(|mac| link_local(mac.octets()) == address)
}
