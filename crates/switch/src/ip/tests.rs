use std::net::Ipv6Addr;

use etherparse::PacketBuilder;

use super::*;
use crate::refusal::Refusal::{IpService, IpSpoofed, IpUnchecked};

const OWN: [u8; 6] = [2, 0, 0, 0, 0, 1];
const OTHER: [u8; 6] = [2, 0, 0, 0, 0, 9];
const LINK_LOCAL: &str = "fe80::ff:fe00:1";
const HEAD_LEN: usize = 128;

fn judge_with(frame: &[u8], checksum: Checksum) -> Result<(), Refusal> {
    let prefixes = ["192.0.2.1", "198.51.100.0/24", "2001:db8::/64"].map(|it| it.parse().unwrap());
    let (filter, head) =
        (IpFilter::new(&prefixes, &[MacAddress::new(OWN)]), &frame[..frame.len().min(HEAD_LEN)]);
    let addresses = [0, 1].map(|at| MacAddress::new(head.as_chunks().0[at]));
    let verdict = filter.check(
        head,
        &Tags::parse(head).unwrap(),
        addresses,
        &Offload { checksum, gso: None },
    );
    assert!(verdict.is_ok() || !filter.passes_at_a_glance(head, checksum));
    verdict
}

fn judge(frame: &[u8]) -> Result<(), Refusal> {
    let tagged = [&frame[..12], &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2], &frame[12..]].concat();
    let verdict = judge_with(frame, Checksum::Unverified);
    assert_eq!(judge_with(&tagged, Checksum::Unverified), verdict);
    verdict
}

fn link(ether_type: u16, rest: &[u8]) -> Vec<u8> {
    [&[0xff; 6][..], &OWN, &ether_type.to_be_bytes(), rest].concat()
}

fn udp4(source: [u8; 4], from: u16, to: u16) -> Vec<u8> {
    let mut frame = Vec::new();
    let builder =
        PacketBuilder::ethernet2(OWN, OTHER).ipv4(source, [192, 0, 2, 2], 64).udp(from, to);
    builder.write(&mut frame, &[0; 20]).unwrap();
    frame
}

fn arp(ether_type: u16, operation: u8, mac: [u8; 6], ip: [u8; 4]) -> Vec<u8> {
    link(ether_type, &[&[0, 1, 8, 0, 6, 4, 0, operation][..], &mac, &ip, &[0; 10]].concat())
}

fn octets(address: &str) -> [u8; 16] {
    address.parse::<Ipv6Addr>().unwrap().octets()
}

fn ip6(source: &str, next: u8, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u16).to_be_bytes();
    link(
        IPV6,
        &[&[0x60, 0, 0, 0][..], &len, &[next, 255], &octets(source), &octets("ff02::1"), payload]
            .concat(),
    )
}

fn discovery(kind: u8, target: &str, mac: Option<[u8; 6]>) -> Vec<u8> {
    let option = mac.map(|mac| [&[1 + u8::from(kind == 136), 1][..], &mac].concat());
    [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &octets(target), &option.unwrap_or_default()].concat()
}

#[test]
fn ipv4_comes_from_the_ports_addresses_or_from_a_dhcp_client() {
    for (source, from, to, verdict) in [
        ([192, 0, 2, 1], 7, 7, Ok(())),
        ([198, 51, 100, 200], 68, 67, Ok(())),
        ([0; 4], 68, 67, Ok(())),
        ([0; 4], 7, 7, Err(IpSpoofed)),
        ([192, 0, 2, 3], 68, 67, Err(IpSpoofed)),
        ([192, 0, 2, 1], 67, 7, Err(IpService)),
        ([192, 0, 2, 1], 7, 68, Err(IpService)),
    ] {
        assert_eq!(judge(&udp4(source, from, to)), verdict, "{source:?} {from} {to}");
    }
    for (kind, verdict) in [(8, Ok(())), (5, Err(IpService)), (9, Err(IpService))] {
        let mut frame = udp4([192, 0, 2, 1], kind << 8, 0);
        frame[HEADER_LEN + ipv4::PROTOCOL] = 1;
        assert_eq!(judge(&frame), verdict);
    }
}

#[test]
fn arp_claims_only_the_ports_own_addresses() {
    for (frame, verdict) in [
        (arp(ARP, 2, OWN, [192, 0, 2, 1]), Ok(())),
        (arp(ARP, 1, OWN, [0; 4]), Ok(())),
        (arp(RARP, 3, OWN, [0; 4]), Ok(())),
        (arp(ARP, 2, OWN, [0; 4]), Err(IpSpoofed)),
        (arp(ARP, 1, OWN, [192, 0, 2, 2]), Err(IpSpoofed)),
        (arp(ARP, 2, OTHER, [192, 0, 2, 1]), Err(IpSpoofed)),
        (arp(RARP, 4, OWN, [192, 0, 2, 1]), Err(IpService)),
        (link(0x8847, &[0; 50]), Err(IpUnchecked)),
        (link(50, &[0xaa; 50]), Err(IpUnchecked)),
    ] {
        assert_eq!(judge(&frame), verdict, "{frame:x?}");
    }
}

#[test]
fn neighbour_discovery_works_for_the_ports_own_addresses_alone() {
    let solicitation = [133, 0, 0, 0, 0, 0, 0, 0];
    for (source, message, verdict) in [
        (LINK_LOCAL, discovery(135, "2001:db8:1::1", Some(OWN)), Ok(())),
        ("2001:db8::5", discovery(136, LINK_LOCAL, Some(OWN)), Ok(())),
        ("::", discovery(135, "2001:db8::5", None), Ok(())),
        ("::", solicitation.into(), Ok(())),
        ("::", vec![143, 0, 0, 0, 0, 0, 0, 0], Ok(())),
        ("::", discovery(135, "2001:db8:1::1", None), Err(IpSpoofed)),
        ("::", vec![128, 0, 0, 0, 0, 0, 0, 0], Err(IpSpoofed)),
        ("fe80::1", solicitation.into(), Err(IpSpoofed)),
        (LINK_LOCAL, discovery(136, "2001:db8:1::1", None), Err(IpSpoofed)),
        (LINK_LOCAL, discovery(136, LINK_LOCAL, Some(OTHER)), Err(IpSpoofed)),
        (LINK_LOCAL, discovery(134, "::", None), Err(IpService)),
        (LINK_LOCAL, discovery(137, "::", None), Err(IpService)),
        (
            LINK_LOCAL,
            [&solicitation[..], &[14, 9], &[0; 70], &[1, 1], &OTHER].concat(),
            Err(IpUnchecked),
        ),
    ] {
        assert_eq!(judge(&ip6(source, 58, &message)), verdict, "{source} {message:x?}");
    }
}

#[test]
fn no_extension_header_hides_a_message() {
    let (advertisement, echo) = (discovery(134, "::", None), [128, 0, 0, 0, 0, 0, 0, 0]);
    let options =
        |next, units: u8| [&[next, units][..], &vec![0; 6 + 8 * usize::from(units)]].concat();
    let fragment = |next, offset| [next, 0, 0, offset, 0, 0, 0, 1];
    for (next, payload, verdict) in [
        (0, [&options(58, 0)[..], &echo].concat(), Ok(())),
        (44, [&fragment(58, 1)[..], &echo].concat(), Ok(())),
        (44, [&fragment(58, 8)[..], &advertisement].concat(), Ok(())),
        (60, [&options(43, 0)[..], &options(58, 1), &advertisement].concat(), Err(IpService)),
        (51, [&[58, 1][..], &[0; 10], &advertisement].concat(), Err(IpService)),
        (60, [&options(58, 20)[..], &advertisement].concat(), Err(IpUnchecked)),
        (44, [&fragment(60, 1)[..], &options(58, 0), &echo].concat(), Err(IpUnchecked)),
        (44, [&fragment(58, 0)[..], &discovery(136, LINK_LOCAL, None)].concat(), Err(IpUnchecked)),
        (44, fragment(58, 1).into(), Err(IpUnchecked)),
        (60, [&[58, 2, 0, 201, 16][..], &[0; 19], &echo].concat(), Err(IpSpoofed)),
        (17, vec![2, 35, 2, 34, 0, 8, 0, 0], Err(IpService)),
    ] {
        assert_eq!(judge(&ip6(LINK_LOCAL, next, &payload)), verdict, "{next} {payload:x?}");
    }
}

#[test]
fn a_checksum_may_be_left_only_beyond_what_was_checked() {
    let (datagram, claim) =
        (udp4([192, 0, 2, 1], 7, 7), ip6(LINK_LOCAL, 58, &discovery(136, LINK_LOCAL, Some(OWN))));
    for (frame, start, offset, is_allowed) in [
        (&datagram, 34, 6, true),
        (&datagram, 50, 6, true),
        (&datagram, 34, 2, false),
        (&datagram, 14, 12, false),
        (&datagram, 14, 26, false),
        (&claim, 54, 2, true),
        (&claim, 54, 22, false),
        (&claim, 54, 30, false),
    ] {
        let verdict = judge_with(frame, Checksum::Partial { start, offset });
        assert_eq!(verdict.is_ok(), is_allowed, "{start} + {offset}");
    }
}

#[test]
fn an_address_with_a_netmask_is_not_taken_for_its_whole_network() {
    let complaint = "192.0.2.7/24".parse::<Prefix>().unwrap_err();
    assert_eq!(complaint, "write 192.0.2.7 for that one address, or 192.0.2.0/24 for all of them");
    assert!(
        ["192.0.2", "192.0.2.0/33", "fe80::1%eth0", ""]
            .iter()
            .all(|it| it.parse::<Prefix>().is_err())
    );
}
