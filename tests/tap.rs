//! Uplinks, with the host's own network stack at the other end.

use std::net::UdpSocket;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use gangway_pmd::Buffer;
use gangway_rig::{HOST_V4, Network, PATIENCE, random_bytes};

use crate::support::*;

const DEVICES: &str = "--net socket=net.sock --uplink tap=tap0";

fn datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2(mac(2), mac(1))
        .ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64)
        .udp(7, port);
    let mut frame = Vec::new();
    builder.write(&mut frame, payload).unwrap();
    frame
}

/// Sends datagrams to the host and back. The host leaves their checksums to us.
fn assert_echoes(network: &Network, host: &Host) {
    network.ip("link set tap0 address 02:00:00:00:00:01");
    network.configure("tap0");
    network.ip("neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev tap0");
    let socket = UdpSocket::bind((HOST_V4, 0)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut nic = Nic::connect(host, "net.sock", PLAIN);
    for len in [1, 86, 87, 1472] {
        let (payload, mut received) = (random_bytes(len as u64, len), [0; 1500]);
        nic.send(&datagram(socket.local_addr().unwrap().port(), &payload));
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

#[test]
fn a_missing_tap_is_made_brought_up_and_removed_again() {
    let network = Network::enter();
    let host = Host::start(DEVICES);
    assert_echoes(&network, &host);
    assert_eq!(host.device("tap0")["kind"], "uplink");
    drop(host);
    assert!(!network.ip("link").contains("tap0"));
}

#[test]
fn an_existing_tap_of_either_kind_is_used_and_kept() {
    for kind in ["", "multi_queue"] {
        let network = Network::enter();
        network.ip(&format!("tuntap add tap0 mode tap {kind}"));
        network.ip("link set tap0 up");
        assert_echoes(&network, &Host::start(DEVICES));
        assert!(network.ip("link").contains("tap0"));
    }
}

#[test]
fn a_busy_tap_or_another_kind_of_interface_is_refused() {
    let _network = Network::enter();
    let host = Host::start(DEVICES);
    assert_refused(host.directory.path(), "serve --uplink tap=tap0", "another process has it open");
    assert_refused(host.directory.path(), "serve --uplink tap=lo", "not a TAP");
}

#[test]
fn a_frame_in_very_many_buffers_reaches_the_host() {
    let _network = Network::enter();
    let host = Host::start(DEVICES);
    let mut nic = Nic::connect(&host, "net.sock", PLAIN);
    let whole = nic.memory.allocate(1000).unwrap();
    nic.memory.write(whole.address + 12, &frame(2, 1, 988)).unwrap();
    let crumbs: Vec<_> =
        (0..250).map(|number| Buffer { address: whole.address + 4 * number, len: 4 }).collect();
    nic.tx.ring.add(&crumbs, &[]).unwrap();
    nic.tx.notify().unwrap();
    host.wait_for_counter("tap0", "rx_bytes", 988);
}

#[test]
fn a_tap_that_is_deleted_takes_nothing_else_with_it() {
    let network = Network::enter();
    let host = Host::start(DEVICES);
    let mut nic = Nic::connect(&host, "net.sock", PLAIN);
    network.ip("link delete tap0");
    nic.send(&frame(2, 1, 60));
    host.wait_for_counter("tap0", "rx_dropped_offline", 1);
    host.wait_for_log("the TAP is gone");
    assert_idle(&host);
}
