//! The host is the wire here: it sees each packet, and delivers whatever it likes.

use std::collections::{HashSet, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::{Host, Stack};

const NEAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const FAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const SECRET: u8 = 0x5e;

#[derive(Default)]
struct Wire {
    sent: Vec<Vec<u8>>,
    arriving: VecDeque<Vec<u8>>,
}

impl Link for Wire {
    fn mtu(&self) -> usize {
        1500
    }

    fn can_send(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn send(&mut self, frame: &[u8]) -> Result<bool> {
        self.sent.push(frame.into());
        Ok(true)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn receive(&mut self, frame: &mut Frame) -> Result<Option<usize>> {
        Ok(self.arriving.pop_front().map(|bytes| {
            frame[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }))
    }
}

fn end(peer: Ipv4Addr, [outbound, inbound]: [u32; 2]) -> Esp<Wire> {
    let (mut esp, key) =
        (Esp::new(Wire::default()), |spi| Association::new(spi, &[7; 20]).unwrap());
    esp.set_peer(peer, key(outbound), key(inbound)).unwrap();
    esp
}

/// From `NEAR`, with `len` bytes of payload.
fn packet(to: Ipv4Addr, len: usize) -> Vec<u8> {
    let header = [&[2; 12][..], &[8, 0, 0x45], &[0; 11], &NEAR.octets(), &to.octets()];
    let mut frame = [header.concat(), vec![SECRET; len]].concat();
    relabel(&mut frame, IpProtocol::Udp);
    frame
}

fn sealed(lens: impl IntoIterator<Item = usize>) -> Vec<Vec<u8>> {
    let mut near = end(FAR, [1, 2]);
    lens.into_iter().for_each(|len| assert!(near.send(&packet(FAR, len)).unwrap()));
    near.link.sent
}

fn deliver(to: &mut Esp<Wire>, frame: &[u8]) -> Option<Vec<u8>> {
    let mut room = [0; MAX_FRAME_LEN];
    to.link.arriving.push_back(frame.into());
    to.receive(&mut room).unwrap().map(|len| room[..len].into())
}

#[test]
fn each_length_up_to_the_mtu_arrives_whole_and_unseen() {
    let (mut far, most) = (end(NEAR, [2, 1]), end(FAR, [1, 2]).mtu() - IP_HEADER_LEN);
    for (len, frame) in sealed(0..=most).iter().enumerate() {
        assert!(frame.len() <= 1514 && !frame.windows(8).any(|bytes| bytes == [SECRET; 8]));
        assert_eq!(deliver(&mut far, frame), Some(packet(FAR, len)));
    }
    assert!(matches!(end(FAR, [1, 2]).send(&packet(FAR, most + 1)), Err(Error::Invalid(_))));
}

#[test]
fn nothing_but_arp_passes_in_the_clear() {
    let changed = |at: usize, byte| {
        let mut frame = packet(FAR, 100);
        frame[at] = byte;
        frame
    };
    let mut near = end(FAR, [1, 2]);
    // For a stranger, of another EtherType, and a fragment.
    for frame in [packet(NEAR, 100), changed(12, 0x86), changed(20, 0x20)] {
        assert!(matches!(near.send(&frame), Err(Error::Unprotected)));
    }
    near.send(&changed(13, 6)).unwrap();
    assert_eq!(near.link.sent, [&changed(13, 6)[..ARP_FRAME_LEN]]);

    let mut far = end(NEAR, [2, 1]);
    assert_eq!((deliver(&mut far, &packet(FAR, 100)), far.dropped()), (None, 1));
    let mut reflected = sealed([100]).remove(0);
    reflected[26..30].copy_from_slice(&FAR.octets());
    assert_eq!(deliver(&mut near, &reflected), None);
}

#[test]
fn no_nonce_comes_twice_even_with_one_key_and_a_spent_key_is_refused() {
    let frames = [(); 50].map(|()| sealed([0; 20])).concat();
    assert_eq!(frames.iter().map(|frame| &frame[42..50]).collect::<HashSet<_>>().len(), 1000);

    let mut near = end(FAR, [1, 2]);
    near.peers.get_mut(&FAR).unwrap().outbound.sent = u32::MAX - 1;
    assert!(near.send(&packet(FAR, 1)).unwrap());
    (0..2).for_each(|_| assert!(matches!(near.send(&packet(FAR, 1)), Err(Error::KeyExhausted))));
    assert_eq!(near.link.sent.len(), 1);
}

proptest! {
    #[test]
    fn a_packet_is_taken_once_and_only_within_the_window(order in prop::collection::vec(0..300usize, 0..600)) {
        let (frames, mut far, mut taken) = (sealed(0..300), end(NEAR, [2, 1]), HashSet::new());
        for number in order {
            let is_recent = taken.iter().all(|&other| other < number + 128);
            let expected = (is_recent && taken.insert(number)).then(|| packet(FAR, number));
            prop_assert_eq!(deliver(&mut far, &frames[number]), expected);
        }
    }

    #[test]
    fn a_changed_packet_is_dropped_and_costs_the_real_one_nothing(at in 34..168usize, bits in 1..=255u8, len in 0..168usize) {
        let (frame, mut far) = (sealed([100]).remove(0), end(NEAR, [2, 1]));
        let mut forged = frame.clone();
        forged[at] ^= bits;
        let mut cut = frame[..len].to_vec();
        if len >= 34 {
            relabel(&mut cut, IpProtocol::IpSecEsp);
        }
        prop_assert_eq!([deliver(&mut far, &forged), deliver(&mut far, &cut)], [None, None]);
        prop_assert!(deliver(&mut far, &frame).is_some());
    }

    /// The IP header is not authenticated, and ARP is not at all.
    #[test]
    fn no_header_makes_the_stack_panic_or_leak(changes in prop::collection::vec((0..42usize, any::<u8>()), 0..4), is_arp: bool) {
        let arp = [&[2; 12][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[2; 6], &NEAR.octets(), &[0; 6], &FAR.octets()];
        // An unknown protocol gets an ICMP error, which quotes the plaintext.
        let (mut near, mut inner) = (end(FAR, [1, 2]), packet(FAR, 100));
        relabel(&mut inner, 253.into());
        near.send(&inner).unwrap();
        let mut frame = if is_arp { arp.concat() } else { near.link.sent.remove(0) };
        let is_answered = !is_arp && changes.is_empty();
        changes.into_iter().for_each(|(at, byte)| frame[at] = byte);
        let host = Host { mac: [2; 6], address: FAR, prefix_len: 24, gateway: None };
        let astray = Host { gateway: Some(0.into()), ..host };
        prop_assert!(Stack::new(end(NEAR, [2, 1]), astray).is_err());
        let stack = Stack::new(end(NEAR, [3, 4]), host).unwrap();
        let mut stack = stack.map_link(|_| Ok(end(NEAR, [2, 1]))).unwrap();
        stack.link().link.arriving.extend([arp.concat(), frame]);
        stack.poll().unwrap();
        prop_assert!(!is_answered || stack.link().link.sent.len() == 2);
        prop_assert!(stack.link().link.sent.iter().all(|sent| super::is_arp(sent) || sent[23] == 50));
    }
}
