//! DPDK's own programs on our driver. `dpdk_offloads` has what it does to single frames.

use std::net::UdpSocket;
use std::time::Duration;

use gangway_probe::payload;
use gangway_rig::{Guest, GuestConfig, HOST_V4, Image, Sharing, wait_until};

use super::direct_io::{PORT, bind};
use super::lab::*;

const WITH_DPDK: GuestConfig = GuestConfig { image: Image::Dpdk, memory: "1G", ..WITH_POOL };
/// DPDK's memory starts here, so each mbuf holds pointers with these upper bytes.
const BASE: u64 = 0x7a5b_0000_0000;
const GUEST_MAC: &str = "52:54:00:00:00:02";
const KEY: &str = "01:02:03:04:05:06:07:08:09:0a:0b:0c:0d:0e:0f:10:11:12:13:14";

/// Gives the port to a program, and waits for it to say `ready`.
fn start(lab: &mut Lab, program: &str, arguments: &str, ready: &str) {
    bind(lab, PORT, "vfio-shpool");
    lab.run(&format!(
        "mkdir -p /var/run; cd /tmp; OPENSSL_MODULES=/sbin {program} --no-huge -m 384 --no-pci --no-telemetry --base-virtaddr {BASE:#x} \
         -d /sbin/librte_mempool_ring.so -d /sbin/librte_net_gangway.so --vdev net_gangway0,device={PORT} \
         {arguments} >said 2>&1 & \
         until grep -q '{ready}' said; do kill -0 $! || {{ cat said; false; }}; sleep 0.2; done"
    ));
}

fn stop(lab: &mut Lab, program: &str) -> String {
    lab.run(&format!(
        "killall {program}; while pidof {program} >/dev/null; do sleep 0.2; done; cat /tmp/said"
    ))
}

/// Datagrams of many flows must come back as they went.
fn assert_echoes(lab: &Lab, len: usize) {
    lab.network.ip(&format!("neighbour replace 192.0.2.2 lladdr {GUEST_MAC} dev tap0"));
    for _ in 0..32 {
        let (socket, mut answer) = (UdpSocket::bind((HOST_V4, 0)).unwrap(), vec![0; len + 1]);
        socket.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        let port = socket.local_addr().unwrap().port();
        wait_until("the datagram is back", || {
            socket.send_to(&payload(len), ("192.0.2.2", port)).unwrap();
            socket.recv(&mut answer).is_ok_and(|got| answer[..got] == payload(len))
        });
    }
}

#[test]
#[ignore = "make test-guest"]
fn testpmd_forwards_jumbo_frames_on_two_queues_and_shares_no_mbuf() {
    // The second is the control: there the scan covers private memory too.
    for sharing in [Sharing::Split, Sharing::Bounced] {
        let mut lab = Lab::start(GuestConfig { sharing, ..WITH_DPDK });
        lab.network.ip("link set tap0 mtu 9000");
        lab.run(&format!("echo 16M >{POOL}/vfio/max_bytes"));
        let arguments = "-- --forward-mode=5tswap --total-num-mbufs=4096 --rxq=2 --txq=2 --max-pkt-len=9018 \
                         --enable-scatter --stats-period=1";
        start(&mut lab, "dpdk-testpmd", arguments, "Port statistics");
        for len in [18, 1472, 8972] {
            assert_echoes(&lab, len);
        }
        let pointer = lab.memory.find(&BASE.to_le_bytes()[4..]);
        assert_eq!(pointer.is_some(), sharing == Sharing::Bounced, "{pointer:?}");
        let said = stop(&mut lab, "dpdk-testpmd");
        assert!(said.contains("Queue= 0 -> TX") && said.contains("Queue= 1 -> TX"), "{said}");
    }
}

#[test]
#[ignore = "make test-guest"]
fn l3fwd_routes() {
    let mut lab = Lab::start(WITH_DPDK);
    // Its own table sends 198.18.0.0/24 to port 0. The host has that address, but sends through the guest.
    for line in [
        "link set tap0 address 02:00:00:00:00:00",
        "address add 198.18.0.1/32 dev lo",
        "link set lo up",
        "route add 198.18.0.1 via 192.0.2.2 table 9",
        "rule add priority 9 table local",
        "rule delete priority 0",
        "rule add priority 1 iif lo to 198.18.0.1 ipproto udp table 9",
    ] {
        lab.network.ip(line);
    }
    lab.network.set("ipv4/conf/tap0/accept_local", "1");
    start(&mut lab, "l3fwd", "-l 0,1 -- -p 1 --config '(0,0,1)'", "entering main loop");
    let (socket, mut answer) = (UdpSocket::bind("198.18.0.1:7").unwrap(), [0; 2000]);
    lab.network.ip(&format!("neighbour replace 192.0.2.2 lladdr {GUEST_MAC} dev tap0"));
    socket.set_read_timeout(Some(gangway_rig::PATIENCE)).unwrap();
    let before = lab.host.counter("net", "tx_frames");
    for _ in 0..32 {
        UdpSocket::bind((HOST_V4, 0)).unwrap().send_to(&payload(1000), "198.18.0.1:7").unwrap();
        let len = socket.recv(&mut answer).unwrap();
        assert!(answer[..len] == payload(1000));
    }
    wait_until("the guest has sent them all", || {
        lab.host.counter("net", "tx_frames") >= before + 32
    });
    stop(&mut lab, "l3fwd");
}

#[test]
#[ignore = "make test-guest"]
fn ipsec_secgw_speaks_with_linux_and_the_host_sees_no_plaintext() {
    let mut lab = Lab::start(WITH_DPDK);
    let config = GuestConfig { number: 3, disks: &[], net: Some("peer.sock"), ..WITHOUT_POOL };
    let mut peer = Guest::boot(lab.host.directory.path(), config);
    peer.run(&format!("/sbin/ip neighbour add 192.0.2.2 lladdr {GUEST_MAC} dev eth0"));
    let mut rules =
        vec!["neigh port 0 52:54:00:00:00:03\\nneigh port 1 02:00:00:00:00:09".to_owned()];
    for (from, to, port, ours, theirs) in [(2, 3, 0, "out", "in"), (3, 2, 1, "in", "out")] {
        let ends = format!("src 192.0.2.{from} dst 192.0.2.{to}");
        peer.run(&format!(
            "/sbin/ip xfrm state add {ends} proto esp spi {from} mode tunnel aead 'rfc4106(gcm(aes))' 0x{} 128; \
             /sbin/ip xfrm policy add {ends} dir {theirs} tmpl {ends} proto esp mode tunnel",
            KEY.replace(':', "")
        ));
        rules.extend([
            format!("sp ipv4 {ours} esp protect {from} pri 1 dst 192.0.2.{to}/32 sport 0:65535 dport 0:65535"),
            format!("sa {ours} {from} aead_algo aes-128-gcm aead_key {KEY} mode ipv4-tunnel {ends}"),
            format!("rt ipv4 dst 192.0.2.{to}/32 port {port}"),
        ]);
    }
    lab.run(&format!("printf '{}\\n' >/tmp/rules", rules.join("\\n")));
    // Its protected side is a TAP into the guest's own kernel.
    let arguments = "-l 1 -d /sbin/librte_net_tap.so -d /sbin/librte_crypto_openssl.so --vdev crypto_openssl \
                     --vdev net_tap0,iface=inner,mac=02:00:00:00:00:09 -- -p 3 -u 1 -s 8192 --config '(0,0,1),(1,0,1)' -f rules";
    start(&mut lab, "ipsec-secgw", arguments, "entering main loop");
    lab.run(
        "ip link set inner mtu 1400; ip address add 192.0.2.2/24 dev inner; \
         /sbin/ip neighbour add 192.0.2.3 lladdr 02:00:00:00:00:08 dev inner",
    );
    let leak = lab.find_leak(|lab| {
        for (port, here, there) in [(7000, "receive", "send"), (7001, "send", "receive")] {
            peer.qemu.say(&format!("probe {there} 192.0.2.3:{port} {MIB} --listen"));
            let said = lab.run(&format!("probe {here} 192.0.2.3:{port} {MIB}"));
            assert_eq!(said + &peer.finish(), "Intact");
        }
    });
    assert_eq!(leak, None);
    stop(&mut lab, "ipsec-secgw");
}
