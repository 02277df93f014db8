//! Access ports, and ports that pass tags through.

use gangway_rig::Network;

use super::offloads::FLOWS;
use super::switch::three_ports;
use crate::support::*;

/// Sends a frame from one port, and returns what each port got.
fn results(nics: &mut [Nic], port: usize, sent: &[u8]) -> Vec<Option<Vec<u8>>> {
    nics[port].send(sent);
    nics.iter_mut().map(|nic| nic.try_receive()).collect()
}

#[test]
fn access_ports_reach_their_own_vlan_and_a_trunk_with_a_tag() {
    let (_host, mut nics) = three_ports([",vlan=5", ",vlan=6", ""]);
    for len in [14, 60, 124, 128, 132, 1514, 65549] {
        let sent = frame(1, EVERYONE, len);
        assert!(results(&mut nics, 0, &sent) == [None, None, Some(tagged(5, &sent))], "{len}");
        // With a priority.
        assert!(results(&mut nics, 2, &tagged(0xe006, &sent)) == [None, Some(sent.clone()), None]);
        assert_eq!(results(&mut nics, 2, &sent), [None, None, None]);
    }
    let (_host, mut nics) = three_ports([",vlan=5", ",vlan=6", ",vlan=5"]);
    let sent = frame(1, 2, 60);
    assert_eq!(results(&mut nics, 0, &sent), [None, None, Some(sent)]);
}

#[test]
fn trunks_pass_all_tags_through() {
    let (_host, mut nics) = three_ports(["", "", ",vlan=9"]);
    let sent = tagged(7, &tagged(9, &frame(1, 2, 200)));
    let service_tagged = [&sent[..12], &[0x88, 0xa8, 0, 9], &sent[16..]].concat();
    for sent in [sent, service_tagged] {
        assert_eq!(results(&mut nics, 0, &sent), [None, Some(sent), None]);
    }
}

#[test]
fn an_access_port_cannot_hop_to_another_vlan() {
    let (host, mut nics) = three_ports([",vlan=5", ",vlan=6,mac=02:00:00:00:00:02", ""]);
    let sent = frame(1, 2, 60);
    for attempt in [sent.clone(), tagged(6, &sent), tagged(5, &tagged(6, &sent)), tagged(0, &sent)]
    {
        assert_eq!(results(&mut nics, 0, &attempt), [None, None, None]);
    }
    host.wait_for_counter("a", "tx_dropped_vlan", 3);
}

#[test]
fn one_address_may_be_in_two_vlans() {
    let (_host, mut nics) = three_ports([",vlan=5", ",vlan=6", ""]);
    (0..2).for_each(|port| _ = results(&mut nics, port, &frame(1, EVERYONE, 60)));
    let sent = frame(3, 1, 60);
    // In one batch, so that a route which is remembered by the addresses alone would show.
    nics[2].send_all(Header::default(), &[tagged(5, &sent), tagged(6, &sent)]);
    for nic in &mut nics[..2] {
        assert_eq!([nic.try_receive(), nic.try_receive()], [Some(sent.clone()), None]);
    }
}

#[test]
fn offloads_and_merging_follow_the_tag() {
    let host = Host::start(
        "--net socket=access.sock,vlan=5 --net socket=trunk.sock --net socket=plain.sock",
    );
    let [mut access, mut trunk] =
        ["access.sock", "trunk.sock"].map(|socket| Nic::connect(&host, socket, OFFLOADS));
    let mut plain = Nic::connect(&host, "plain.sock", PLAIN);
    for flow in FLOWS {
        let (header, large) = (Header::large(flow), flow.partial_frame(0, 20));
        let shifted = Header {
            header_len: header.header_len + 4,
            checksum_start: header.checksum_start + 4,
            ..header
        };
        let on_the_wire: Vec<_> =
            flow.segments(20).iter().map(|segment| tagged(5, segment)).collect();
        access.send_all(header, &[&large]);
        assert!(trunk.receive_with_header() == (shifted, tagged(5, &large)));
        assert!(on_the_wire.iter().all(|segment| plain.receive() == *segment));

        plain.send_all(Header::default(), &on_the_wire);
        assert!(access.receive_with_header() == (header, large.clone()));
        assert!(trunk.receive_with_header() == (shifted, tagged(5, &large)));
    }
    // Without its tag, this checksum would land on the source address.
    let rewrite = Header { checksum_start: 14, checksum_offset: 0, ..Header::partial(FLOWS[0]) };
    trunk.send_all(rewrite, &[tagged(5, &frame(1, 2, 60))]);
    host.wait_for_counter("trunk", "tx_dropped_malformed", 1);
}

#[test]
fn an_uplink_can_be_an_access_port() {
    let network = Network::enter();
    let host = Host::start("--net socket=net.sock --uplink tap=tap0,vlan=5");
    network.introduce("tap0");
    let (mut nic, payload) =
        (Nic::connect(&host, "net.sock", PLAIN), gangway_rig::random_bytes(1, 1400));
    let socket = std::net::UdpSocket::bind("192.0.2.1:9").unwrap();
    socket.send_to(&payload, "192.0.2.2:7").unwrap();
    let received =
        std::iter::repeat_with(|| nic.receive()).find(|frame| frame[..6] == mac(2)).unwrap();
    assert_eq!((&received[12..18], &received[46..]), (&[0x81, 0, 0, 5, 8, 0][..], &payload[..]));

    nic.send(&tagged(5, &datagram(1, 9, &payload)));
    socket.set_read_timeout(Some(gangway_rig::PATIENCE)).unwrap();
    assert_eq!(socket.recv(&mut [0; 1500]).unwrap(), 1400);
}
