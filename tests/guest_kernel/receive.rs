//! What stays in the pool once a frame has been received, and who may see it there.

use etherparse::{EtherType, IpHeaders, IpNumber, Ipv4Header, PacketBuilder, VlanId};
use gangway_probe::Suite::*;
use gangway_rig::{GuestConfig, HOST_V4, serve_once, wait_until};

use super::lab::*;
use super::tls::*;
use crate::support::{EVERYONE, Nic, PLAIN, frame, mac};

const PAYLOAD: &[u8] = &[7; 1200];
const VIRTIO_HEADER_LEN: usize = 12;

/// Each with the number of its bytes that may stay in the pool.
fn sample_frames() -> Vec<(&'static str, Vec<u8>, usize)> {
    let link = || PacketBuilder::ethernet2(mac(1), mac(EVERYONE));
    let (from, to) = ([198, 51, 100, 1], [198, 51, 100, 2]);
    let ipv4 = Ipv4Header::new(0, 64, IpNumber::TCP, from, to).unwrap();
    let vlan = VlanId::try_new(5).unwrap();
    let tcp = |network: etherparse::PacketBuilderStep<IpHeaders>, options: &[u8]| {
        let mut bytes = Vec::new();
        network.tcp(1, 2, 0, 500).options_raw(options).unwrap().write(&mut bytes, PAYLOAD).unwrap();
        bytes
    };
    let with = |header| link().ip(IpHeaders::Ipv4(header, Default::default()));
    let changed = |mut bytes: Vec<u8>, at: usize, new: &[u8]| {
        bytes[at..at + new.len()].copy_from_slice(new);
        bytes
    };
    let (v4, v6) = (tcp(with(ipv4.clone()), &[]), tcp(link().ipv6([1; 16], [2; 16], 64), &[]));
    let mut md5 = [1; 20];
    md5[2..4].copy_from_slice(&[19, 18]);
    let ip_options = Ipv4Header { options: [1; 40].into(), ..ipv4.clone() };
    vec![
        ("TCP", v4.clone(), PAYLOAD.len()),
        ("TCP over IPv6", v6.clone(), PAYLOAD.len()),
        ("the longest options", tcp(with(ip_options), &[1; 40]), PAYLOAD.len()),
        (
            "two VLAN tags",
            tcp(link().double_vlan(vlan, vlan).ipv4(from, to, 64), &[]),
            PAYLOAD.len(),
        ),
        ("signed TCP", tcp(with(ipv4.clone()), &md5), 0),
        ("a fragment", tcp(with(Ipv4Header { more_fragments: true, ..ipv4 }), &[]), 0),
        ("UDP", changed(v4.clone(), 23, &[IpNumber::UDP.0]), 0),
        ("an IPv6 extension", changed(v6, 20, &[IpNumber::AUTHENTICATION_HEADER.0]), 0),
        ("a short IP header", changed(v4.clone(), 14, &[0x44]), 0),
        ("a short TCP header", changed(v4.clone(), 46, &[0x40]), 0),
        ("MACsec", changed(v4, 12, &EtherType::MACSEC.0.to_be_bytes()), 0),
        ("several buffers", frame(1, EVERYONE, 9000), 0),
    ]
}

#[test]
#[ignore = "make test-guest"]
fn only_the_payload_of_plain_tcp_stays_in_the_pool() {
    let mut lab = Lab::start(WITH_POOL);
    lab.network.ip("link set tap0 down");
    let mut nic = Nic::connect(&lab.host, "peer.sock", PLAIN);
    for (name, frame, stays) in sample_frames() {
        let cost = lab.measure(|lab| {
            let count = "cat /sys/class/net/eth0/statistics/rx_packets";
            let before = lab.run(count);
            nic.send(&frame);
            wait_until("the guest has the frame", || lab.run(count) != before);
        });
        assert_eq!(cost.copied, VIRTIO_HEADER_LEN + frame.len() - stays, "{name}");
    }
}

fn download_plain(lab: &mut Lab, len: usize, flags: &str) -> Cost {
    lab.measure(|lab| {
        let (address, _server) = serve_once(HOST_V4, move |stream| send_all(stream, len));
        assert_eq!(lab.run(&format!("probe receive {address} {len} {flags}")), "Intact");
    })
}

#[test]
#[ignore = "make test-guest"]
fn a_pipe_gets_a_copy() {
    let (mut lab, len) = (Lab::start(WITH_POOL), 4 * MIB);
    assert!(download_plain(&mut lab, len, "").copied < len / 50);
    assert!(download_plain(&mut lab, len, "--splice").copied >= len);
}

#[test]
#[ignore = "make test-guest"]
fn xdp_turns_shared_buffers_off_until_it_is_gone() {
    // XDP refuses a device that has these.
    let net_properties = FIT_FOR_XDP;
    let (mut lab, len) = (Lab::start(GuestConfig { net_properties, ..WITH_POOL }), 2 * MIB);
    lab.run("probe xdp $(cat /sys/class/net/eth0/ifindex) >/tmp/xdp &");
    lab.run("until test -s /tmp/xdp; do sleep 0.1; done");
    // The first frames land in the shared buffers that were already posted.
    let cost = lab.measure_secret(|lab| download(lab, HOST_V4, Tls13Aes128, len, ""));
    assert!(cost.rx == 0 && cost.copied > 100_000, "{cost:?}");

    lab.run("killall probe; while /sbin/ip link show eth0 | grep -q xdp; do sleep 0.1; done");
    assert!(lab.measure_secret(|lab| download(lab, HOST_V4, Tls13Aes128, len, "")).rx > 0);
}

#[test]
#[ignore = "make test-guest"]
fn receiving_into_the_pool_takes_the_parameter_and_mergeable_buffers() {
    for (config, case) in [
        (GuestConfig { parameters: "shpool=32M", ..WITH_POOL }, "without shpool.rx"),
        (
            GuestConfig { net_properties: ",mrg_rxbuf=off", ..WITH_POOL },
            "without mergeable buffers",
        ),
    ] {
        let mut lab = Lab::start(config);
        let [_, received] = both_ways(&mut lab, HOST_V4, Tls13Aes128, case);
        assert!(received >= 100.0 && lab.counter("rx/allocated_bytes") == 0);
        assert!(lab.counter("tls/allocated_bytes") >= 16 * MIB);
    }
}
