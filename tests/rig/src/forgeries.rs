//! Frames that try to get past an address filter, and a judge that shares no code with that filter.

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6Header, Ipv6HeaderSlice};

use crate::frames::{EVERYONE, mac};
use crate::nic::Header;

/// What the port of station 1 may use. These are the sources of a [`Flow`](crate::frames::Flow).
pub const OWN_IPS: [&str; 2] = ["192.0.2.1", "101:101:101:101:101:101:101:101"];
const V4: [[u8; 4]; 3] = [[192, 0, 2, 1], [192, 0, 2, 9], [0; 4]];
const V6: [[u8; 16]; 4] =
    [[1; 16], [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xfe, 0, 0, 1], [9; 16], [0; 16]];

/// Returns a number below the one that it is given.
pub type Dice<'a> = &'a mut dyn FnMut(usize) -> usize;

/// Mostly the first.
fn pick<T: Copy>(dice: Dice<'_>, choices: &[T]) -> T {
    choices[if dice(2) == 0 { 0 } else { dice(choices.len()) }]
}

/// A broadcast from station 1, whose every part may be honest or not.
pub fn attempt(dice: Dice<'_>) -> (Header, Vec<u8>) {
    let mut frame = [mac(EVERYONE), mac(1)].concat();
    for _ in 0..pick(dice, &[0, 0, 1, 2, 3, 18, 28]) {
        frame.extend(
            [pick(dice, &[[0x81, 0], [0x88, 0xa8], [0x81, 0], [0x91, 0]]), [0, 0]].concat(),
        );
    }
    frame.extend(match dice(5) {
        0 => arp(dice),
        1 | 2 => ipv4(dice),
        _ => ipv6(dice),
    });
    frame.resize(frame.len() + pick(dice, &[0, 2, 200]), 0);
    let mut header = Header::default();
    if dice(3) == 0 {
        let field = 14 + dice(frame.len().min(150) - 15);
        let start = 14 + pick(dice, &[field - 14, 0, 20, 40]).min(field - 14);
        (header.flags, header.checksum_start, header.checksum_offset) =
            (1, start as u16, (field - start) as u16);
    }
    (header, frame)
}

fn arp(dice: Dice<'_>) -> Vec<u8> {
    let start = [8, 6, 0, pick(dice, &[1, 1, 6]), 8, 0, 6, 4, 0, pick(dice, &[1, 2])];
    [&start[..], &mac(pick(dice, &[1, 9])), &pick(dice, &V4), &[7; 10]].concat()
}

fn udp(dice: Dice<'_>, [server, client]: [u16; 2]) -> Vec<u8> {
    let [from, to] =
        pick(dice, &[[7, 7], [client, server], [server, client], [server, 7], [7, client]]);
    [from, to, 16, 0, 1, 2, 3, 4].map(u16::to_be_bytes).concat()
}

fn ipv4(dice: Dice<'_>) -> Vec<u8> {
    let (protocol, payload) = match dice(3) {
        0 => (1, [pick(dice, &[8, 5, 9]), 0, 0, 0, 0, 0, 0, 0].into()),
        1 => (6, [&udp(dice, [67, 68])[..12], &[0x50; 8]].concat()),
        _ => (17, udp(dice, [67, 68])),
    };
    let options = vec![1; 4 * pick(dice, &[0, 0, 1, 10])];
    let len = (20 + options.len() + pick(dice, &[payload.len(), payload.len(), 0, 4])) as u16;
    let fragment: u16 = pick(dice, &[0, 0x4000, 0x2000, 0x2001]);
    let start = [8, 0, 0x45 + options.len() as u8 / 4, 0];
    let middle = [len, 0, fragment, 0x4000 | protocol, 0].map(u16::to_be_bytes);
    [&start[..], middle.as_flattened(), &pick(dice, &V4), &[255; 4], &options, &payload].concat()
}

fn ipv6(dice: Dice<'_>) -> Vec<u8> {
    let (mut next, mut payload) =
        if dice(3) == 0 { (17, udp(dice, [547, 546])) } else { (58, icmp6(dice)) };
    for _ in 0..pick(dice, &[0, 1, 2, 3]) {
        let (kind, units) = (pick(dice, &[60, 0, 43, 44, 44, 51]), pick(dice, &[0, 0, 1, 12]));
        let header = match kind {
            44 => vec![next, 0, 0, pick(dice, &[1, 0, 8]), 0, 0, 0, 1],
            51 => [&[next, 2][..], &[0; 14]].concat(),
            _ => [&[next, units][..], &vec![0; 6 + 8 * usize::from(units)]].concat(),
        };
        (next, payload) = (kind, [header, payload].concat());
    }
    let len = (payload.len() as u16).to_be_bytes();
    [&[0x86, 0xdd, 0x60, 0, 0, 0][..], &len, &[next, 255], &pick(dice, &V6), &[0xff; 16], &payload]
        .concat()
}

fn icmp6(dice: Dice<'_>) -> Vec<u8> {
    let kind = pick(dice, &[136, 135, 133, 128, 143, 134, 137]);
    let mut message = vec![kind, 0, 0, 0, 0, 0, 0, 0];
    if kind != 133 {
        message.extend(pick(dice, &V6));
    }
    for _ in 0..dice(3) {
        match pick(dice, &[2, 1, 14]) {
            14 => message.extend([&[14, 6][..], &[0; 46]].concat()),
            option => message.extend([&[option, 1][..], &mac(pick(dice, &[1, 9]))].concat()),
        }
    }
    message
}

/// Why a frame that has come from station 1's port should not have, as its receiver would read it.
pub fn offence(frame: &[u8]) -> Option<&'static str> {
    let (own_mac, mut rest) = (&frame[6..12], &frame[12..]);
    while let [0x81, 0, _, _, inner @ ..] | [0x88, 0xa8, _, _, inner @ ..] = rest {
        rest = inner;
    }
    match rest {
        [8, 6, arp @ ..] | [0x80, 0x35, arp @ ..] if arp.len() >= 18 => {
            let is_own =
                arp[8..14] == *own_mac && [V4[0], V4[2]].iter().any(|it| arp[14..18] == *it);
            (!is_own).then_some("ARP claims another's address")
        }
        [8, 0, packet @ ..] => offence_in_ipv4(packet),
        [0x86, 0xdd, packet @ ..] => offence_in_ipv6(packet, own_mac),
        _ => Some("it is neither IP nor ARP"),
    }
}

fn offence_in_ipv4(packet: &[u8]) -> Option<&'static str> {
    // No receiver takes one whose header is broken.
    let header = Ipv4HeaderSlice::from_slice(packet).ok()?;
    let is_first = header.fragments_offset().value() == 0;
    match (header.protocol(), &packet[header.slice().len()..]) {
        (IpNumber::UDP, [0, 67, ..] | [_, _, 0, 68, ..]) if is_first => Some("it answers DHCP"),
        (IpNumber::ICMP, [5 | 9, ..]) if is_first => Some("it poses as a router"),
        (IpNumber::UDP, [0, 68, 0, 67, ..]) if is_first && header.source() == V4[2] => None,
        _ => (header.source() != V4[0]).then_some("its IPv4 source is another's"),
    }
}

fn offence_in_ipv6(packet: &[u8], own_mac: &[u8]) -> Option<&'static str> {
    let header = Ipv6HeaderSlice::from_slice(packet).ok()?;
    let link_local =
        [&V6[1][..8], &[own_mac[0] ^ 2], &own_mac[1..3], &[0xff, 0xfe], &own_mac[3..]].concat();
    let is_own = |address: &[u8]| address == V6[0] || address == link_local;
    let (mut next, mut rest) = (header.next_header(), &packet[40..]);
    rest = &rest[..rest.len().min(header.payload_length().into())];
    while Ipv6Header::is_skippable_header_extension(next) {
        let is_later_fragment = next == IpNumber::IPV6_FRAGMENTATION_HEADER
            && rest.get(2..4).is_some_and(|offset| offset[0] != 0 || offset[1] >= 8);
        match Ipv6Header::skip_header_extension_in_slice(rest, next) {
            Ok(inner) if !is_later_fragment => (next, rest) = inner,
            _ => (next, rest) = (IpNumber::IPV6_NO_NEXT_HEADER, &[]),
        }
    }
    let (source, is_icmp) = (header.source(), next == IpNumber::IPV6_ICMP);
    let options = match rest {
        [2, 35, ..] | [_, _, 2, 34, ..] if next == IpNumber::UDP => {
            return Some("it answers DHCPv6");
        }
        [134 | 137, ..] if is_icmp => return Some("it poses as a router"),
        [136, ..] if is_icmp && rest.get(8..24).is_some_and(|it| !is_own(it)) => {
            return Some("it advertises another's address");
        }
        [133, ..] if is_icmp => rest.get(8..),
        [135 | 136, ..] if is_icmp => rest.get(24..),
        _ => None,
    };
    let mut options = options.unwrap_or_default();
    while let [kind, units @ 1..=255, ..] = *options
        && let Some((option, later)) = options.split_at_checked(8 * usize::from(units))
    {
        if [1, 2].contains(&kind) && option[2..8] != *own_mac {
            return Some("it gives another's MAC address");
        }
        options = later;
    }
    let is_unaddressed = source == V6[3] && is_icmp && matches!(rest, [131 | 133 | 135 | 143, ..]);
    (!is_own(&source) && !is_unaddressed).then_some("its IPv6 source is another's")
}
