//! Traffic between a port and the host's own network stack.

use std::net::UdpSocket;

use etherparse::{SlicedPacket, TransportSlice};
use gangway_rig::frames::{datagram, mac};
use gangway_rig::nic::{Nic, PLAIN};
use gangway_rig::{HOST_V4, Network, PATIENCE, random_bytes};

use super::Host;

/// Sends datagrams to the host and back. Over a TAP, the host leaves their checksums to us.
pub fn assert_echoes(network: &Network, host: &Host, link: &str) {
    network.introduce(link);
    let socket = UdpSocket::bind((HOST_V4, 0)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut nic = Nic::connect(host, "net.sock", PLAIN);
    for len in [1, 86, 87, 1472] {
        let (payload, mut received) = (random_bytes(len as u64, len), [0; 1500]);
        nic.send(&datagram(1, socket.local_addr().unwrap().port(), &payload));
        let (count, peer) = socket.recv_from(&mut received).unwrap();
        assert_eq!(received[..count], payload);

        socket.send_to(&payload, peer).unwrap();
        // The host also announces itself over IPv6.
        let reply =
            std::iter::repeat_with(|| nic.receive()).find(|frame| frame[..6] == mac(2)).unwrap();
        let Some(TransportSlice::Udp(udp)) = SlicedPacket::from_ethernet(&reply).unwrap().transport
        else {
            panic!("not UDP")
        };
        assert_eq!(udp.payload(), payload);
        let checksum =
            udp.to_header().calc_checksum_ipv4_raw([192, 0, 2, 1], [192, 0, 2, 2], &payload);
        assert_eq!(checksum, Ok(udp.checksum()));
    }
}
