//! A port is kept to its own addresses.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gangway_rig::forgeries::{OWN_IPS, attempt, offence};
use gangway_rig::{Guest, GuestConfig, HOST_V4, HOST_V6, PATIENCE, Process, command, wait_until};
use serde_json::json;

use super::switch::three_ports;
use crate::support::*;

fn filter() -> String {
    format!(",mac=02:00:00:00:00:01,ip={},ip={}", OWN_IPS[0], OWN_IPS[1])
}

#[test]
fn no_forgery_passes_by_tags_extension_headers_fragments_or_offloads() {
    let host = Host::start(&format!("--net socket=a.sock{} --net socket=b.sock", filter()));
    let (mut sender, mut receiver) =
        (Nic::connect(&host, "a.sock", OFFLOADS), Nic::connect(&host, "b.sock", PLAIN));
    let mut try_all = |rounds| {
        let (mut dice, mut offences, mut passed) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
        for _ in 0..rounds {
            let attempts = [(); 4].map(|()| attempt(&mut |below| dice.usize(..below)));
            sender.send_all(attempts[0].0, &attempts.map(|(_, frame)| frame));
            for frame in std::iter::from_fn(|| receiver.try_receive()) {
                passed += 1;
                offences.extend(offence(&frame).map(|offence| (offence, frame)));
            }
        }
        (passed, offences)
    };
    let (passed, offences) = try_all(10_000);
    assert!(passed > 3000 && offences.is_empty(), "{passed} passed: {:x?}", offences.first());
    for cause in ["spoofed", "service", "unchecked"] {
        assert!(host.counter("a", &format!("tx_dropped_ip_{cause}")) > 1000, "{cause}");
    }

    host.control("set", "a --unset ip");
    let kinds: std::collections::BTreeSet<_> = try_all(1000).1.into_iter().map(|it| it.0).collect();
    assert_eq!(kinds.len(), 9, "without the filter, the judge finds only {kinds:?}");
}

#[test]
fn no_forgery_passes_by_being_rewritten_while_it_is_checked() {
    const SOURCE_END: [u64; 2] = [29, 37];
    // Each receiver has frames take another loop, and segments are merged for the second.
    for (features, pairs, ipv6) in
        [(PLAIN, 1, false), (OFFLOADS, 1, false), (PLAIN, 2, true), (OFFLOADS, 1, true)]
    {
        let host = Host::start(&format!("--net socket=a.sock{} --net socket=b.sock", filter()));
        let mut sender = Nic::connect(&host, "a.sock", OFFLOADS);
        let mut receiver = Nic::without_buffers(&host, "b.sock", features, pairs);
        receiver.post(256, 2048);
        let (flow, is_done) = (Flow { ipv6, port: 1 }, AtomicBool::new(false));
        let header = if features == PLAIN { Header::default() } else { Header::partial(flow) };
        let buffers: Vec<_> =
            (0..32).map(|at| sender.stage_with(header, &flow.partial_frame(at, 1))).collect();
        let (memory, mut passed) = (sender.memory.clone(), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    let at = buffers[fastrand::usize(..32)].address
                        + HEADER_LEN as u64
                        + SOURCE_END[usize::from(ipv6)];
                    memory.write(at, &[if fastrand::u8(..4) == 0 { 9 } else { 1 }]).unwrap();
                }
            });
            let mut worst = None;
            for _ in 0..500 {
                sender.offer(buffers.iter().copied());
                buffers.iter().for_each(|_| _ = sender.tx.wait(PATIENCE).unwrap());
                for (_, frame) in std::iter::from_fn(|| receiver.try_receive_with_header()) {
                    (passed, worst) = (passed + 1, worst.or(offence(&frame)));
                }
            }
            is_done.store(true, Relaxed);
            assert_eq!(worst, None);
        });
        assert!(passed > 500 && host.counter("a", "tx_dropped_ip_spoofed") > 500);
    }
}

#[test]
fn link_local_frames_pass_only_from_ports_that_may_send_them() {
    let lldp = [&[1, 0x80, 0xc2, 0, 0, 0x0e][..], &mac(1), &[0x88, 0xcc], &[0; 46]].concat();
    for (keys, passes) in [
        ("", true),
        (",link-local=off", false),
        (",mac=02:00:00:00:00:01", false),
        (",ip=192.0.2.1", false),
        (",mac=02:00:00:00:00:01,ip=192.0.2.1,link-local=on", true),
    ] {
        let (host, mut nics) = three_ports([keys, "", ""]);
        nics[0].send(&lldp);
        assert_eq!(nics[1].try_receive().is_some(), passes, "{keys}");
        host.wait_for_counter("a", "tx_dropped_link_local", (!passes).into());
    }
}

#[test]
fn isolation_changes_live() {
    let (host, mut nics) = three_ports([",isolated=on", ",mac=02:00:00:00:00:02", ""]);
    for (change, is_reached) in [("isolated=on", false), ("--unset isolated", true)] {
        host.control("set", &format!("b {change}"));
        [EVERYONE, 2].into_iter().for_each(|to| nics[0].send(&frame(1, to, 60)));
        assert_eq!([(); 2].map(|()| nics[1].try_receive().is_some()), [is_reached; 2]);
        assert!(nics[2].try_receive().is_some());
    }
    assert_eq!(host.counter("a", "tx_dropped_isolated"), 1);
    assert!(host.stats("").contains("tx_dropped_isolated"));
}

#[test]
fn a_tenants_ports_share_a_further_address_across_pollers_and_no_other_tenant_does() {
    let macs = |own| format!("mac=02:00:00:00:00:0{own},mac=02:00:00:00:00:09");
    let host = Host::start(&format!(
        "--net socket=a.sock,tenant=acme,{} --net socket=b.sock,tenant=acme,{} --net socket=c.sock{}",
        macs(1),
        macs(2),
        two_pollers()
    ));
    let mut nics = ["a.sock", "b.sock", "c.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    for master in [1, 0, 1] {
        let (advertisement, question) = (frame(9, 3, 60), frame(3, 9, 60));
        nics[master].send(&advertisement);
        assert_eq!(nics[2].receive(), advertisement);
        nics[2].send(&question);
        assert_eq!(nics[master].receive(), question);
    }
    assert_daemon_refuses(
        &host,
        "add",
        &format!("net socket=d.sock,{}", macs(4)),
        "only a tenant's further ones",
    );
    assert_daemon_refuses(
        &host,
        "add",
        "net socket=d.sock,tenant=acme,mac=02:00:00:00:00:09",
        "two ports",
    );
    assert_daemon_refuses(&host, "set", "b tenant=other", "only a tenant's further ones");
}

#[test]
fn repeated_keys_are_arrays_in_the_file_and_in_json_and_outlast_a_restart() {
    let text = "[[net]]\nsocket = 'a.sock'\nmac = ['02:00:00:00:00:01']\nip = ['192.0.2.1', '2001:db8::/64']\n";
    let mut host = serve_file(text, "");
    let keys = |host: &Host| ["mac", "ip"].map(|key| listed(host, "a")["keys"][key].clone());
    assert_eq!(keys(&host), [json!("02:00:00:00:00:01"), json!(["192.0.2.1", "2001:db8::/64"])]);
    assert!(host.control("set", "a ip=192.0.2.3 ip=::3").contains("ip=192.0.2.3,ip=::3,"));
    host.process.kill();
    host.start_again();
    assert_eq!(keys(&host)[1], json!(["192.0.2.3", "::3"]));
    assert_daemon_refuses(&host, "set", "a ip=192.0.2.3/24", "or 192.0.2.0/24 for all of them");
    std::fs::write(host.path("gangway.toml"), "[[net]]\nsocket = 'a.sock'\nip = []").unwrap();
    assert_daemon_refuses(&host, "reload", "", "gangway.toml:3: ip needs one value");
}

#[test]
fn linux_gets_its_addresses_by_dhcp_and_slaac_and_a_neighbour_cannot_draw_its_traffic() {
    const SLAAC: &str = "2001:db8::5054:ff:fe00:2";
    let (network, host) = with_uplink(&format!(
        "{PORT},ip=192.0.2.20,ip={SLAAC} --net socket=rival.sock,mac=52:54:00:00:00:03,ip=192.0.2.3"
    ));
    let server = "--no-daemon --conf-file= --port=0 --interface=tap0 --leasefile-ro --no-ping --enable-ra \
                  --dhcp-range=192.0.2.20,192.0.2.20 --dhcp-range=2001:db8::,ra-only";
    let _server =
        Process::spawn(command("/usr/sbin/dnsmasq", server), host.directory.path(), "dnsmasq");
    let mut guest = Guest::boot(host.directory.path(), NET);
    guest.run(&format!(
        "ip link set eth0 down; ip address flush dev eth0; echo 1 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up; \
         printf '#!/bin/sh\\n[ $1 != bound ] || ip address add $ip/24 dev eth0' >/tmp/bound; chmod +x /tmp/bound; \
         udhcpc -i eth0 -s /tmp/bound -q -t 30; until ip address show eth0 | grep {SLAAC} | grep -qv tentative; do sleep 0.2; done"
    ));
    let carry = |guest: &mut Guest| {
        for address in [HOST_V4, HOST_V6] {
            network.download(guest, address, MIB);
            network.upload(guest, address, MIB);
        }
    };
    carry(&mut guest);

    let config = GuestConfig { number: 3, net: Some("rival.sock"), ..NET };
    let mut rival = Guest::boot(host.directory.path(), config);
    rival.run(&format!(
        "ping -c 1 {HOST_V4}; ip address add 192.0.2.20/32 dev eth0; \
         ip address del 2001:db8::3/64 dev eth0; ip address add {SLAAC}/64 dev eth0"
    ));
    let is_drawn =
        |address| network.ip(&format!("neighbour show {address}")).contains("52:54:00:00:00:03");
    let attack = format!(
        "arping -U -c 1 -s 192.0.2.20 -I eth0 192.0.2.20; ip -6 neigh flush dev eth0; ping -c 1 -W 1 -I {SLAAC} {HOST_V6} || true"
    );
    rival.run(&attack);
    assert!(host.counter("rival", "tx_dropped_ip_spoofed") >= 2);
    assert!(!is_drawn("192.0.2.20") && !is_drawn(SLAAC));
    carry(&mut guest);

    host.control("set", "rival --unset ip");
    wait_until("the attack works without the filter", || {
        rival.run(&attack);
        is_drawn("192.0.2.20") && is_drawn(SLAAC)
    });
}
