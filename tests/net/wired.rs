//! A port that is wired straight to a TAP which a platform owns.

use std::io::Write;
use std::process::Stdio;

use gangway_rig::tap::Tap;
use gangway_rig::{Guest, GuestConfig, HOST_V4, Network, command, run, wait_until};

use super::in_place::receiver;
use super::sole_taker::{await_fast_path, foreign};
use crate::support::*;

const PORT: &str = "--net socket=net.sock,mac=02:00:00:00:00:02,tap=tap0";

#[test]
fn it_attaches_to_either_kind_of_tap_from_any_poller() {
    for (kind, pollers) in
        [("", String::new()), ("", two_pollers()), ("multi_queue", two_pollers())]
    {
        let network = Network::enter();
        network.ip(&format!("tuntap add tap0 mode tap {kind}"));
        network.ip("link set tap0 up");
        let host = Host::start(&format!("{pollers} --net socket=other.sock"));
        host.control("add", PORT.trim_start_matches('-'));
        assert_echoes(&network, &host, "tap0");
        assert_eq!(states(&host).split(", ").count(), 2);
        assert_daemon_refuses(&host, "add", "uplink tap=tap0", "tap0 is used twice");
        assert_daemon_refuses(&host, "set", "net switch=x", "a wired port has no switch");
        assert_daemon_refuses(&host, "remove", "net --delete-tap", "no tap= uplink");
        host.control("remove", "net --force");
        assert!(network.ip("link show tap0").contains("NO-CARRIER"));
    }
}

#[test]
fn it_attaches_to_a_macvtap_and_to_its_successor() {
    let network = Network::enter();
    network.lay_cable(1);
    let host = Host::start(PORT);
    // Its device file is named after its index, and all namespaces share /dev.
    for index in [0, 1].map(|round| 1_000_000 + 2 * host.process.id() + round) {
        network.ip(&format!(
            "link add link nic0 name tap0 index {index} address 02:00:00:00:00:02 up type macvtap"
        ));
        await_condition(&host, "net", "ok");
        assert_echoes(&network, &host, "far0");
        network.ip("link delete tap0");
        await_condition(&host, "net", "link-gone");
        network.ip("address flush dev far0");
        network.ip("neighbour flush dev far0 nud all");
    }
}

#[test]
fn it_never_makes_a_tap_and_counts_what_it_could_not_send() {
    let network = Network::enter();
    let host = Host::start(PORT);
    assert!(await_condition(&host, "net", "link-gone").contains("tap0 is missing"));
    Nic::connect(&host, "net.sock", PLAIN).send(&frame(2, 1, 60));
    host.wait_for_counter("net", "tx_dropped_offline", 1);
    assert_idle(&host);
    assert!(!network.ip("link").contains("tap0"));
    assert_refused(&host.path("."), "serve --net socket=x.sock,tap=lo", "not a TAP");
}

#[test]
fn large_frames_take_one_copy_whatever_their_address_and_filters_and_limits_still_apply() {
    let network = Network::enter();
    let tap = Tap::new(&network);
    let host = Host::start(&format!(
        "--net socket=a.sock --net socket=b.sock,mac=02:00:00:00:00:02,tap=tap0{}",
        two_pollers()
    ));
    let (mut wire, (mut nic, _)) =
        (tap.sender(&[]).unwrap(), receiver(&host, "b.sock", OFFLOADS, 1536));
    await_fast_path(&host, &mut wire, &mut nic);
    let (before, sent) = (host.counter("b", "read_in_place"), foreign());
    wire.send_one(sent.0, &sent.1);
    assert!(nic.receive_with_header() == sent);
    host.wait_for_counter("b", "read_in_place", before + 1);

    [frame(3, 1, 60), frame(2, 1, 60)].iter().for_each(|frame| nic.send(frame));
    host.wait_for_log("drops frames from 02:00:00:00:00:03");
    host.control("set", "b ip=192.0.2.9 rx-pps=1");
    nic.send(&datagram(1, 9, b"from another address"));
    host.wait_for_counter("b", "tx_dropped_ip_spoofed", 1);
    assert_eq!(network.received("tap0"), 1);
    (0..20).for_each(|_| wire.send_one(Header::default(), &frame(1, 2, 60)));
    wait_until("the limit drops some", || host.counter("b", "rx_dropped_rate") > 0);
    assert_eq!(host.counter("a", "rx_dropped_offline"), 0);
}

#[test]
fn linux_keeps_its_tcp_behind_a_bridge_and_a_firewall_across_a_restart_and_a_new_tap() {
    const RULES: &str = "
        table bridge platform {
            chain input {
                type filter hook input priority 0; policy drop
                iifname tap0 ether saddr 52:54:00:00:00:02 meta l4proto != icmp counter accept
                ether type arp accept
            }
        }";
    let network = Network::enter();
    network.ip("link add br0 address 02:00:00:00:00:01 up type bridge");
    network.configure("br0");
    let mut nft = command("/usr/sbin/nft", "--file -").stdin(Stdio::piped()).spawn().unwrap();
    writeln!(nft.stdin.take().unwrap(), "{RULES}").unwrap();
    assert!(nft.wait().unwrap().success());
    let make_tap =
        || ["tuntap add tap0 mode tap", "link set tap0 master br0 up"].map(|it| network.ip(it));
    make_tap();
    let mut host = Host::start(
        "--blk socket=disk.sock,path=disk.img --net socket=net.sock,mac=52:54:00:00:00:02,tap=tap0",
    );
    let mut guest =
        Guest::boot(host.directory.path(), GuestConfig { disks: &["disk.sock"], ..NET });
    let load = GuestLoad::start(&mut guest);

    host.process.kill();
    host.start_again();
    load.assert_goes_on(&mut guest);
    network.ip("link delete tap0");
    await_condition(&host, "net", "link-gone");
    make_tap();
    load.finish(&mut guest);
    assert_eq!(host.process.log().matches("net: connected").count(), 1);
    guest.run(&format!("if ping -c 1 -W 1 {HOST_V4}; then false; fi"));
    assert!(!run(&mut command("/usr/sbin/nft", "list ruleset")).contains("packets 0 "));
}
