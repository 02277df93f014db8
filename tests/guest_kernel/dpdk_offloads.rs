//! The DPDK driver's checksums, statistics and refusals, with testpmd on the host.

use gangway_rig::{Network, Pages, Process, testpmd, use_our_driver};

use crate::support::*;

const PORTS: &str = "--net socket=dpdk.sock,coalesce=off --net socket=wire.sock,coalesce=off";

fn launch(network: &Network, host: &Host, keys: &str, arguments: &str) -> Process {
    let mut command = testpmd(network, host.directory.path(), 0, Pages::Ordinary);
    use_our_driver(&mut command).arg(format!("--vdev=net_gangway0,{keys}"));
    command
        .args(["--", "-i", "--total-num-mbufs=4096", "--no-flush-rx"])
        .args(arguments.split_whitespace());
    let mut process = Process::spawn(command, host.directory.path(), "testpmd");
    process.hear_until("Done");
    process
}

fn figure(lines: &[String], name: &str) -> usize {
    let rest = lines.iter().rev().find_map(|line| line.split_once(name)).unwrap().1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "make test-guest"]
fn checksums_are_checked_and_filled_in_and_frames_are_counted() {
    let (network, host) = (Network::enter(), Host::start(PORTS));
    // One queue then receives for two pairs, and long frames take several mbufs.
    let arguments =
        "--enable-rx-cksum --enable-scatter --mbuf-size=640 --txq=2 --tx-offloads=0x800e";
    let mut dpdk = launch(&network, &host, "device=dpdk.sock,mac=02:00:00:00:00:01", arguments);
    dpdk.say("set fwd csum\nset eth-peer 0 02:00:00:00:00:02\nstart");
    dpdk.hear_until("nb forwarding cores");
    let mut wire = Nic::connect(&host, "wire.sock", &[]);
    let flow = |ipv6| Flow { ipv6, port: 1000 };
    // Each with the offset of a checksum, and whether that is IP's.
    let cases = [
        (datagram(1, 9, &[7; 1401]), 40, false),
        (datagram(1, 10, b"short"), 24, true),
        (flow(false).frame(0, 1), 50, false),
        (flow(true).frame(0, 1), 70, false),
    ];
    for (frame, at, _) in &cases {
        for damage in [0, 0x55] {
            let mut sent = frame.clone();
            sent[..12].copy_from_slice(&[mac(1), mac(2)].concat());
            sent[*at] ^= damage;
            wire.send(&sent);
            assert_eq!(wire.receive()[12..], frame[12..]);
        }
    }
    dpdk.say("stop");
    let lines = dpdk.hear_until("Accumulated");
    let bad_ip = cases.iter().filter(|case| case.2).count();
    assert_eq!(
        ["Bad-ipcsum:", "Bad-l4csum:"].map(|name| figure(&lines, name)),
        [bad_ip, cases.len() - bad_ip]
    );
    dpdk.say("show port stats 0");
    let lines = dpdk.hear_until("TX-bytes:");
    let bytes = 2 * cases.iter().map(|case| case.0.len()).sum::<usize>();
    let names = ["RX-packets:", "TX-packets:", "RX-bytes:", "TX-bytes:"];
    assert_eq!(names.map(|name| figure(&lines, name)), [8, 8, bytes, bytes]);
}

#[test]
#[ignore = "make test-guest"]
fn wrong_keys_get_a_message() {
    let (network, host) = (Network::enter(), Host::start(PORTS));
    for (keys, complaint) in [
        ("path=dpdk.sock", "it takes device="),
        ("device=gone.sock", "cannot open gone.sock"),
        ("device=dpdk.sock,mac=2", "mac=2 is not like"),
    ] {
        assert!(launch(&network, &host, keys, "").log().contains(complaint), "{keys}");
    }
}
