//! Software segmentation.

use std::num::NonZeroU16;

use etherparse::{EtherType, IpHeaders, IpNumber, Ipv4Header, PacketBuilder};
use gangway_packet::{Checksum, Gso, GsoKind, IpVersion};
use gangway_reassembly::{Uncuttable, segment};

use crate::frames::*;

pub fn cut(mut frame: Vec<u8>, kind: GsoKind, size: u16) -> Result<Vec<Vec<u8>>, Uncuttable> {
    let gso = Gso { kind, size: NonZeroU16::new(size).unwrap(), header_len: 0, ecn: false };
    let mut pieces = Vec::new();
    let outcome = segment(&mut frame, Checksum::Valid, gso, |piece| pieces.push(piece.to_vec()));
    assert_eq!(outcome.is_ok(), !pieces.is_empty());
    outcome.map(|()| pieces)
}

pub const TCP: GsoKind = GsoKind::Tcp(IpVersion::V4);

fn datagram(ipv6: bool, id: u16, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let header = Ipv4Header::new(0, 64, IpNumber::UDP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
    let network = match ipv6 {
        true => link.ipv6([1; 16], [2; 16], 64),
        false => link
            .ip(IpHeaders::Ipv4(Ipv4Header { identification: id, ..header }, Default::default())),
    };
    let mut frame = Vec::new();
    network.udp(1, 2).write(&mut frame, payload).unwrap();
    frame
}

#[test]
fn cwr_goes_on_the_first_segment_and_fin_on_the_last() {
    for (oddity, carrier) in [(Oddity::Cwr, 0), (Oddity::Fin, 1)] {
        let first = Segment::first(false, 1, 100);
        let mut expected = [first, Segment { len: 50, ..first.next() }];
        expected[carrier].oddity = Some(oddity);
        let large = Segment { len: 150, oddity: Some(oddity), ..first };
        assert_eq!(cut(large.frame(), TCP, 100).unwrap(), expected.map(Segment::frame));
    }
}

#[test]
fn a_large_udp_frame_becomes_whole_datagrams_with_every_checksum_there_is() {
    let every_word: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_be_bytes).collect();
    for ipv6 in [false, true] {
        for (payload, size) in
            every_word.chunks(4096).map(|part| (part, 2)).chain([(&every_word[..2501], 1000)])
        {
            let expected =
                (0..).zip(payload.chunks(size)).map(|(id, part)| datagram(ipv6, id, part));
            let pieces = cut(datagram(ipv6, 0, payload), GsoKind::Udp, size as u16).unwrap();
            assert!(pieces.into_iter().eq(expected));
        }
    }
}

#[test]
fn a_frame_of_another_protocol_than_its_header_claims_is_refused() {
    let arp = [&[0; 12][..], &EtherType::ARP.0.to_be_bytes(), &[0; 200]].concat();
    assert_eq!(cut(arp, TCP, 100), Err(Uncuttable));
    assert_eq!(cut(datagram(false, 0, &[0; 200]), TCP, 100), Err(Uncuttable));
    assert_eq!(cut(Segment::first(false, 0, 200).frame(), GsoKind::Udp, 100), Err(Uncuttable));
}
