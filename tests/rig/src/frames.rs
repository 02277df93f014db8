//! Ethernet frames between stations that are named by one byte.

use std::ops::Range;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, TcpHeader};

use crate::random_bytes;

pub const EVERYONE: u8 = 0xff;

pub fn mac(station: u8) -> [u8; 6] {
    if station == EVERYONE { [0xff; 6] } else { [2, 0, 0, 0, 0, station] }
}

/// A frame of `len` bytes in all, of an EtherType set aside for experiments, and unlike any other.
pub fn frame(from: u8, to: u8, len: usize) -> Vec<u8> {
    [&mac(to)[..], &mac(from), &[0x88, 0xb6], &random_bytes(fastrand::u64(..), len - 14)].concat()
}

/// The frame with an 802.1Q tag in front of any that it has.
pub fn tagged(vlan: u16, frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &vlan.to_be_bytes(), &frame[12..]].concat()
}

/// From station 2 at 192.0.2.2, by way of station 1, to a port of 192.0.2.`host`.
pub fn datagram(host: u8, port: u16, payload: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2(mac(2), mac(1))
        .ipv4([192, 0, 2, 2], [192, 0, 2, host], 64)
        .udp(7, port);
    let mut frame = Vec::new();
    builder.write(&mut frame, payload).unwrap();
    frame
}

/// A TCP flow from station 1 to station 2.
#[derive(Clone, Copy)]
pub struct Flow {
    pub ipv6: bool,
    pub port: u16,
}

impl Flow {
    pub const SEGMENT_LEN: usize = 1000;

    pub fn transport_offset(self) -> u16 {
        if self.ipv6 { 54 } else { 34 }
    }

    /// The frame that starts at segment `number` and holds `count` segments' worth of the stream.
    pub fn frame(self, number: usize, count: usize) -> Vec<u8> {
        let bytes = number * Self::SEGMENT_LEN..(number + count) * Self::SEGMENT_LEN;
        self.segment(number, bytes, |_| ())
    }

    /// The flow's segment `number`, with these `bytes` of the stream and an adjusted header.
    pub fn segment(
        self,
        number: usize,
        bytes: Range<usize>,
        adjust: fn(&mut TcpHeader),
    ) -> Vec<u8> {
        let link = PacketBuilder::ethernet2(mac(1), mac(2));
        let network = if self.ipv6 {
            link.ipv6([1; 16], [2; 16], 64)
        } else {
            let header =
                Ipv4Header::new(0, 64, IpNumber::TCP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
            link.ip(IpHeaders::Ipv4(
                Ipv4Header { identification: number as u16, ..header },
                Default::default(),
            ))
        };
        let mut header = TcpHeader::new(self.port, 80, bytes.start as u32, 500);
        (header.ack, header.acknowledgment_number) = (true, 1);
        adjust(&mut header);
        let builder = network.tcp_header(header);
        let mut frame = Vec::new();
        builder.write(&mut frame, &bytes.map(|at| (at % 251) as u8).collect::<Vec<_>>()).unwrap();
        frame
    }

    /// Like `frame`, with only the pseudo-header summed into the checksum.
    pub fn partial_frame(self, number: usize, count: usize) -> Vec<u8> {
        self.with_partial_checksum(self.frame(number, count))
    }

    /// Leaves only the pseudo-header in the checksum of one of the flow's frames.
    pub fn with_partial_checksum(self, mut frame: Vec<u8>) -> Vec<u8> {
        let transport = usize::from(self.transport_offset());
        let addresses = &frame[if self.ipv6 { 22 } else { 26 }..transport];
        let words =
            addresses.chunks(2).map(|pair| usize::from(pair[0]) << 8 | usize::from(pair[1]));
        let sum = (words.sum::<usize>() + 6 + frame.len() - transport) % 0xffff;
        frame[transport + 16..transport + 18].copy_from_slice(&(sum as u16).to_be_bytes());
        frame
    }

    pub fn segments(self, count: usize) -> Vec<Vec<u8>> {
        (0..count).map(|number| self.frame(number, 1)).collect()
    }
}
