//! Protocols that decrypt in place, between the guest and a second one whose memory nobody watches.

use gangway_rig::{Guest, GuestConfig};

use super::lab::*;
use super::tls::send_all;

const LEN: usize = MIB;
const IP: &str = "/sbin/ip";
const PEER: &str = "192.0.2.3";
const ESP_KEY: &str = "aead 'rfc4106(gcm(aes))' 0x0102030405060708090a0b0c0d0e0f1011121314 128";

/// Where a connection ends in the guest.
#[derive(Clone, Copy)]
struct Place {
    /// Runs a command there.
    prefix: &'static str,
    address: &'static str,
}

const OUTSIDE: Place = Place { prefix: "", address: "192.0.2.2" };
/// A namespace that the guest forwards to, through a veth.
const INSIDE: Place = Place { prefix: "/sbin/ip netns exec inside", address: "198.51.100.2" };

struct Pair {
    peer: Guest,
    lab: Lab,
    port: u16,
}

impl Pair {
    fn start() -> Self {
        let mut lab = Lab::start(WITH_POOL);
        let config = GuestConfig { number: 3, disks: &[], net: Some("peer.sock"), ..WITHOUT_POOL };
        let mut peer = Guest::boot(lab.host.directory.path(), config);
        lab.run(&format!(
            "mkdir -p /var/run; {IP} netns add inside; {IP} link add outer type veth peer inner netns inside; \
             {IP} address add 198.51.100.1/24 dev outer; {IP} link set outer up; \
             {IP} -n inside address add {}/24 dev inner; {IP} -n inside link set inner up; \
             {IP} -n inside route add default via 198.51.100.1; echo 1 >/proc/sys/net/ipv4/ip_forward",
            INSIDE.address
        ));
        peer.run(&format!("{IP} route add 198.51.100.0/24 via {}", OUTSIDE.address));
        Self { peer, lab, port: 7000 }
    }

    fn run_on_both(&mut self, place: Place, line: impl Fn(bool) -> String) {
        self.lab.run(&format!("{} sh -ec \"{}\"", place.prefix, line(true)));
        self.peer.run(&line(false));
    }

    /// Moves a payload between `place` and the peer's `address`: first in, then out.
    fn exchange(&mut self, place: Place, address: &str, flags: &str) -> [Cost; 2] {
        [["receive", "send"], ["send", "receive"]].map(|[here, there]| {
            self.port += 1;
            let end = format!("{address}:{} {LEN} {flags}", self.port);
            self.lab.measure_secret(|lab| {
                self.peer.qemu.say(&format!("probe {there} {end} --listen"));
                let said = lab.run(&format!("{} probe {here} {end}", place.prefix));
                assert_eq!(said + &self.peer.finish(), "Intact");
            })
        })
    }

    fn exchange_with_and_without_gro(
        &mut self,
        place: Place,
        address: &str,
        flags: &str,
    ) -> [[Cost; 2]; 2] {
        ["on", "off"].map(|gro| {
            self.lab.run(&format!(
                "ethtool -K eth0 gro {gro}; {} ethtool -K inner gro {gro}",
                INSIDE.prefix
            ));
            self.exchange(place, address, flags)
        })
    }

    fn assert_tunnel_hides_all(&mut self, place: Place, tunnel: &str) {
        for [received, _] in self.exchange_with_and_without_gro(place, "203.0.113.3", "") {
            assert!(received.copied >= LEN, "{received:?}");
        }
        let [_, sent] = self.exchange(place, "203.0.113.3", "--tls Tls13Aes128");
        assert_eq!(sent.tls, 0, "the host is not meant to see TLS records within {tunnel}");
    }

    /// Has ESP in tunnel mode between the peer and `gateway` carry the traffic of `client` to the
    /// peer's 203.0.113.3. `encapsulation` is told whether the state is for the way out of the guest.
    fn start_esp(&mut self, gateway: Place, client: Place, encapsulation: impl Fn(bool) -> String) {
        self.peer.run(&format!("{IP} address replace 203.0.113.3/32 dev eth0"));
        self.lab.run(&format!("{IP} route replace 203.0.113.3 via {PEER}"));
        self.run_on_both(gateway, |in_guest| {
            let mut line = format!("{IP} xfrm state flush; {IP} xfrm policy flush");
            for (leaves_guest, outer, inner) in [
                (true, [gateway.address, PEER], [client.address, "203.0.113.3"]),
                (false, [PEER, gateway.address], ["203.0.113.3", client.address]),
            ] {
                let id = format!("src {} dst {} proto esp spi 256 mode tunnel", outer[0], outer[1]);
                line += &format!(
                    "; {IP} xfrm state add {id} {ESP_KEY} {}",
                    encapsulation(leaves_guest)
                );
                for direction in
                    if leaves_guest == in_guest { &["out"][..] } else { &["in", "fwd"] }
                {
                    line += &format!(
                        "; {IP} xfrm policy add src {} dst {} dir {direction} tmpl {id}",
                        inner[0], inner[1]
                    );
                }
            }
            line
        });
    }
}

#[test]
#[ignore = "make test-guest"]
fn esp_leaks_nothing() {
    let mut pair = Pair::start();
    for place in [OUTSIDE, INSIDE] {
        pair.start_esp(place, place, |_| String::new());
        pair.assert_tunnel_hides_all(place, "ESP");
        pair.run_on_both(place, |_| format!("{IP} xfrm policy flush"));
    }
}

/// This one passes the driver as plain TCP.
#[test]
#[ignore = "make test-guest"]
fn esp_within_tcp_leaks_nothing() {
    let mut pair = Pair::start();
    let carrier = |flags| format!("probe esp-in-tcp {PEER}:4500 {flags} >/tmp/port &");
    let port = "until test -s /tmp/port; do sleep 0.1; done; cat /tmp/port";
    pair.peer.run(&carrier("--listen"));
    pair.lab.run(&carrier(""));
    let ports = [pair.lab.run(port), pair.peer.run(port)];
    pair.start_esp(OUTSIDE, OUTSIDE, |leaves_guest| {
        let (from, to) = (usize::from(!leaves_guest), usize::from(leaves_guest));
        format!("encap espintcp {} {} 0.0.0.0", ports[from], ports[to])
    });
    for [received, _] in pair.exchange_with_and_without_gro(OUTSIDE, "203.0.113.3", "") {
        assert!(received.copied >= LEN, "{received:?}");
    }
    pair.lab.run("killall probe");
}

#[test]
#[ignore = "make test-guest"]
fn tcp_is_copied_before_it_is_forwarded_into_esp() {
    let mut pair = Pair::start();
    let host = Place { prefix: "", address: "192.0.2.1" };
    pair.lab.network.ip(&format!("route add 203.0.113.3 via {} mtu 1400", OUTSIDE.address));
    pair.lab
        .run("for setting in /proc/sys/net/ipv4/conf/*/send_redirects; do echo 0 >$setting; done");
    pair.start_esp(OUTSIDE, host, |_| String::new());
    pair.peer.qemu.say(&format!("probe receive 203.0.113.3:7000 {LEN} --listen"));
    let cost = pair.lab.measure(|_| {
        let mut stream = None;
        gangway_rig::wait_until("the peer listens", || {
            stream = std::net::TcpStream::connect("203.0.113.3:7000").ok();
            stream.is_some()
        });
        send_all(stream.unwrap(), LEN).unwrap();
    });
    assert_eq!(pair.peer.finish(), "Intact");
    assert!(cost.copied >= LEN, "{cost:?}");
}

#[test]
#[ignore = "make test-guest"]
fn wireguard_leaks_nothing() {
    let mut pair = Pair::start();
    let new_key = "umask 077; wg genkey | tee /tmp/key | wg pubkey";
    let keys = [pair.lab.run(new_key), pair.peer.run(new_key)];
    for place in [OUTSIDE, INSIDE] {
        pair.run_on_both(place, |in_guest| {
            let (number, key, other) = if in_guest { (2, &keys[1], PEER) } else { (3, &keys[0], place.address) };
            format!(
                "{IP} link add wg0 up type wireguard; {IP} address add 203.0.113.{number}/24 dev wg0; \
                 wg set wg0 listen-port 51820 private-key /tmp/key \
                 peer {key} endpoint {other}:51820 allowed-ips 203.0.113.0/24"
            )
        });
        pair.assert_tunnel_hides_all(place, "WireGuard");
        pair.run_on_both(place, |_| format!("{IP} link delete wg0"));
    }
}

#[test]
#[ignore = "make test-guest"]
fn ktls_leaks_nothing_with_or_without_gro_and_behind_a_veth() {
    let mut pair = Pair::start();
    for place in [OUTSIDE, INSIDE] {
        for [received, _] in pair.exchange_with_and_without_gro(place, PEER, "--tls Tls13Aes128") {
            assert!(received.bounced + received.copied < LEN / 10, "{received:?}");
        }
        for [received, _] in pair.exchange_with_and_without_gro(place, PEER, "--tls Tls12Chacha") {
            assert!(received.copied >= LEN, "{received:?}");
        }
    }
}

#[test]
#[ignore = "make test-guest"]
fn records_that_tcp_md5_signs_stay_out_of_the_pool() {
    let [_, sent] = Pair::start().exchange(OUTSIDE, PEER, "--tls Tls13Aes128 --md5");
    assert!(sent.tls == 0 && sent.bounced >= LEN, "{sent:?}");
}
