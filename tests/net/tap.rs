//! Uplinks, with the host's own network stack at the other end.

use std::net::UdpSocket;

use gangway_pmd::raw::Buffer;
use gangway_rig::{HOST_V4, Network, PATIENCE, random_bytes, wait_until};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::UdpGsoSegment;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketType, eth};

use super::offloads::{large_datagram, with_uso};
use crate::support::*;

const DEVICES: &str = "--net socket=net.sock --uplink tap=tap0";

#[test]
fn a_missing_tap_is_made_brought_up_and_removed_again() {
    let network = Network::enter();
    let host = Host::start(DEVICES);
    assert_echoes(&network, &host, "tap0");
    assert_eq!(host.device("tap0")["kind"], "uplink");
    drop(host);
    wait_until("the TAP is gone", || !network.ip("link").contains("tap0"));
}

#[test]
fn an_existing_tap_of_either_kind_is_used_and_kept() {
    for (kind, pollers) in ["", "multi_queue"]
        .into_iter()
        .flat_map(|kind| [(kind, String::new()), (kind, two_pollers())])
    {
        let network = Network::enter();
        network.ip(&format!("tuntap add tap0 mode tap {kind}"));
        network.ip("link set tap0 up");
        assert_echoes(&network, &Host::start(&format!("{pollers} {DEVICES}")), "tap0");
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
    let capture =
        rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL)).unwrap();
    set_socket_timeout(&capture, Timeout::Recv, Some(PATIENCE)).unwrap();
    let sent = frame(2, 1, 3988);
    let whole = nic.stage(&sent);
    let crumbs: Vec<_> =
        (0..250).map(|number| Buffer { address: whole.address + 16 * number, len: 16 }).collect();
    nic.tx.ring.add(&crumbs, &[]).unwrap();
    nic.tx.notify().unwrap();

    let mut buffer = [0; 5000];
    let received = loop {
        let len = rustix::io::read(&capture, &mut buffer).expect("no frame came");
        // The socket also sees the host announce itself over IPv6.
        if buffer[6..12] == mac(2) {
            break &buffer[..len];
        }
    };
    assert!(received == sent, "the host received other bytes than the guest sent");
    host.wait_for_counter("tap0", "rx_bytes", 3988);
}

#[test]
fn a_tap_that_is_deleted_takes_nothing_else_with_it() {
    let network = Network::enter();
    let host = Host::start(DEVICES);
    let mut nic = Nic::connect(&host, "net.sock", PLAIN);
    network.ip("link delete tap0");
    nic.send(&frame(2, 1, 60));
    host.wait_for_counter("tap0", "rx_dropped_offline", 1);
    host.wait_for_log("the interface tap0 is missing");
    assert_idle(&host);
}

#[test]
fn a_flood_to_the_host_does_not_starve_what_comes_back() {
    const FRAMES: u16 = 30_000;
    let network = Network::enter();
    let host = Host::start(DEVICES);
    network.introduce("tap0");
    network.set("ipv4/ip_forward", "1");
    let mut nic = Nic::with_rings(&host, "net.sock", PLAIN, 1, 32768);
    nic.post(32768, 256);
    // The host routes each one straight back, into a queue that holds a thousand.
    let payload = |number: u16| number.to_be_bytes().repeat(9);
    let flood: Vec<_> =
        (0..FRAMES).map(|number| nic.stage(&datagram(3, 9, &payload(number)))).collect();
    nic.offer(flood);
    for number in 0..FRAMES {
        // The host also sends redirects, which are longer.
        let echo = std::iter::repeat_with(|| nic.receive())
            .find(|frame| frame[..6] == mac(2) && frame.len() == 60)
            .unwrap();
        assert_eq!(echo[42..], payload(number), "echo {number}");
    }
}

#[test]
fn large_udp_frames_cross_a_tap_both_ways() {
    let network = Network::enter();
    let host = Host::start(DEVICES);
    network.introduce("tap0");
    let socket = UdpSocket::bind((HOST_V4, 0)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut nic, payload) = (Nic::connect(&host, "net.sock", &with_uso()), random_bytes(1, 4500));
    let (header, frame) = large_datagram(socket.local_addr().unwrap().port(), &payload);
    nic.send_all(header, &[frame]);
    for part in payload.chunks(1000) {
        let mut received = [0; 5000];
        let (len, _) = socket.recv_from(&mut received).unwrap();
        assert_eq!(received[..len], *part);
    }

    setsockopt(&socket, UdpGsoSegment, &1000).unwrap();
    socket.send_to(&payload, "192.0.2.2:7").unwrap();
    let (header, frame) = std::iter::repeat_with(|| nic.receive_with_header())
        .find(|(_, frame)| frame[..6] == mac(2))
        .unwrap();
    assert_eq!((header.gso_type, header.gso_size, &frame[42..]), (5, 1000, &payload[..]));
}
