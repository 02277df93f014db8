//! kTLS in the guest, against rustls on the host.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};

use gangway_probe::Suite::{self, *};
use gangway_probe::{MARKER, TlsStream, Verdict, judge, payload};
use gangway_rig::{GuestConfig, HOST_V4, HOST_V6, PATIENCE, command, run, serve_once};

use super::lab::*;

const LEN: usize = 4 * MIB;
const SEND_PATHS: [&str; 4] = ["sendmsg", "more --piece 5000", "sendfile", "splice"];

pub fn accept(stream: TcpStream, suite: Suite) -> TlsStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    gangway_probe::accept(stream, suite).unwrap()
}

/// Has the probe start `job`, and waits until it pauses.
pub fn start_paused(lab: &mut Lab, job: &str) {
    lab.guest.qemu.say(&format!("{job} </dev/ttyS1"));
    lab.guest.qemu.hear_until("paused");
}

pub fn resume(lab: &mut Lab) -> String {
    lab.run("")
}

pub fn upload(lab: &mut Lab, host: IpAddr, suite: Suite, len: usize, via: &str) {
    let (address, server) = serve_once(host, move |stream| judge(accept(stream, suite), len));
    lab.run(&format!("probe send {address} {len} --tls {suite:?} --via {via}"));
    assert_eq!(server.join().unwrap(), Verdict::Intact, "{suite:?} via {via}");
}

/// Sends a payload and waits for the peer to close.
pub fn send_all(mut stream: impl Read + Write, len: usize) -> std::io::Result<()> {
    stream.write_all(&payload(len))?;
    stream.flush()?;
    // kTLS sends no close_notify, which rustls reports as an error.
    let _ = stream.read(&mut [0]);
    Ok(())
}

pub fn download(lab: &mut Lab, host: IpAddr, suite: Suite, len: usize, flags: &str) {
    let (address, server) = serve_once(host, move |stream| send_all(accept(stream, suite), len));
    let verdict = lab.run(&format!("probe receive {address} {len} --tls {suite:?} {flags}"));
    assert_eq!(verdict, "Intact", "{suite:?}");
    server.join().unwrap().unwrap();
}

/// The bytes bounced or copied, as percentages, for an upload and a download.
pub fn both_ways(lab: &mut Lab, host: IpAddr, suite: Suite, case: &str) -> [f64; 2] {
    let len = 16 * MIB;
    let up = lab.measure_secret(|lab| upload(lab, host, suite, len, "sendmsg"));
    let down = lab.measure_secret(|lab| download(lab, host, suite, len, ""));
    [(up, "send"), (down, "receive")]
        .map(|(cost, verb)| cost.percent_of(len, &format!("kTLS {verb}, {case}")))
}

#[track_caller]
pub fn assert_zero_copy(lab: &mut Lab, host: IpAddr, suite: Suite, case: &str) {
    let percentages = both_ways(lab, host, suite, case);
    assert!(percentages.iter().all(|&percent| percent <= 2.0), "{case}: {percentages:?}");
}

/// Stock kTLS keeps the plaintext of an open record in the pages that its ciphertext will go to.
fn assert_open_record_is_hidden(lab: &mut Lab, suite: Suite) {
    let (address, server) = serve_once(HOST_V4, move |stream| judge(accept(stream, suite), 5000));
    start_paused(
        lab,
        &format!("probe send {address} 5000 --tls {suite:?} --via more --piece 1000 --pause"),
    );
    assert_eq!(lab.memory.find(MARKER), None, "{suite:?}");
    resume(lab);
    assert_eq!(server.join().unwrap(), Verdict::Intact);
}

/// The costs of every way to send, and of every way to receive.
fn try_all_paths(lab: &mut Lab, suite: Suite, len: usize) -> ([Cost; 4], [Cost; 2]) {
    assert_open_record_is_hidden(lab, suite);
    (
        SEND_PATHS.map(|via| lab.measure_secret(|lab| upload(lab, HOST_V4, suite, len, via))),
        ["", "--splice"]
            .map(|flags| lab.measure_secret(|lab| download(lab, HOST_V4, suite, len, flags))),
    )
}

#[test]
#[ignore = "make test-guest"]
fn aes_gcm_is_not_bounced() {
    let mut lab = Lab::start(WITH_POOL);
    assert_zero_copy(&mut lab, HOST_V4, Tls13Aes128, "TLS 1.3, IPv4");
    assert_zero_copy(&mut lab, HOST_V6, Tls12Aes256, "TLS 1.2, IPv6");

    // The host now sends bursts of wire-sized segments, as a NIC would deliver them.
    run(&mut command("ethtool", "-K tap0 tso off"));
    let merged = lab.host.counter("net", "merged_segments");
    assert_zero_copy(&mut lab, HOST_V4, Tls13Aes128, "bursts merged by the daemon");
    assert!(lab.host.counter("net", "merged_segments") > merged + 1000);

    // One by one, too few come within the daemon's hold time to make large frames.
    lab.network.forbid_large_frames("tap0");
    let [sent, received] = both_ways(&mut lab, HOST_V4, Tls13Aes128, "segments one by one");
    assert!(sent <= 2.0, "{sent}% of what was sent");
    // A slow host merges fewer segments, and with none merged it is about 5.5%.
    assert!(received <= 6.0, "{received}% of what was received");
}

#[test]
#[ignore = "make test-guest"]
fn a_full_receive_buffer_does_not_make_ktls_copy() {
    let mut lab = Lab::start(WITH_POOL);
    lab.run("echo 4096 131072 131072 >/proc/sys/net/ipv4/tcp_rmem");
    let cost = lab.measure(|lab| download(lab, HOST_V4, Tls13Aes128, LEN, ""));
    assert!(cost.percent_of(LEN, "kTLS receive, a buffer of 128 KiB") <= 2.0, "{cost:?}");
}

#[test]
#[ignore = "make test-guest, with an older CPU"]
fn allowed_drivers_use_the_pool_on_every_path_and_leak_nothing() {
    for (cpu, driver, suites) in [
        (AVX_CPU, "generic-gcm-aesni-avx-once", [Tls12Aes128, Tls13Aes256]),
        (AESNI_CPU, "generic-gcm-aesni-once", [Tls12Aes256, Tls13Aes128]),
    ] {
        let mut lab = Lab::start(GuestConfig { cpu, ..WITH_POOL });
        assert_eq!(lab.driver("gcm(aes)"), driver);
        for suite in suites {
            let (sent, received) = try_all_paths(&mut lab, suite, LEN);
            // A connection this short may never reach large frames, so allow for more headers.
            let is_small = |cost: &Cost| cost.bounced + cost.copied < LEN / 10;
            assert!(sent.iter().all(|cost| cost.tls >= LEN && is_small(cost)), "{sent:?}");
            assert!(received.iter().all(is_small), "{received:?}");
            // These records end in every length of partial block, and leave chunks at odd offsets.
            lab.measure_secret(|lab| {
                for piece in 137..153 {
                    upload(lab, HOST_V4, suite, 10_000, &format!("sendmsg --piece {piece}"));
                }
            });
        }
    }
}

#[test]
#[ignore = "make test-guest, with an older CPU"]
fn other_drivers_get_a_private_copy_and_leak_nothing() {
    let mut lab = Lab::start(GuestConfig { cpu: PLAIN_CPU, ..WITH_POOL });
    for suite in [Tls12Chacha, Tls13Chacha, Tls12Aes128, Tls13Aes256] {
        let (sent, received) = try_all_paths(&mut lab, suite, MIB);
        assert!(sent.iter().all(|cost| cost.tls == 0 && cost.bounced >= MIB), "{sent:?}");
        assert!(received.iter().all(|cost| cost.copied >= MIB), "{received:?}");
    }
    assert!(lab.driver("gcm(aes)").starts_with("gcm_base("));
}

#[test]
#[ignore = "make test-guest"]
fn connections_within_the_guest_take_no_shared_page() {
    let mut lab = Lab::start(WITH_POOL);
    lab.run("ip link set lo up");
    // The second is the guest's own address on the virtio device.
    for address in ["127.0.0.1:7000", "192.0.2.2:7001"] {
        for suite in [Tls13Aes128, Tls13Chacha] {
            let end = format!("{address} {LEN} --tls {suite:?}");
            let cost = lab.measure_secret(|lab| {
                assert_eq!(
                    lab.run(&format!("probe send {end} & probe receive {end} --listen; wait")),
                    "Intact"
                );
            });
            assert!(cost.tls == 0 && cost.copied < 10_000, "{cost:?}");
        }
    }
}

#[test]
#[ignore = "make test-guest"]
fn a_connection_that_netfilter_turns_to_a_sidecar_takes_no_shared_page() {
    let mut lab = Lab::start(WITH_POOL);
    lab.run(
        "ip link set lo up; nft 'add table ip nat; add chain ip nat out { type nat hook output priority 0; }; \
         add rule ip nat out tcp dport 443 redirect to :7000'",
    );
    let cost = lab.measure_secret(|lab| {
        let rest = format!("{LEN} --tls Tls13Aes128");
        let both = format!(
            "probe send {HOST_V4}:443 {rest} & probe receive 127.0.0.1:7000 {rest} --listen; wait"
        );
        assert_eq!(lab.run(&both), "Intact");
    });
    assert_eq!(cost.tls, 0);
}

#[test]
#[ignore = "make test-guest"]
fn a_record_that_failed_in_the_pool_is_the_sockets_last() {
    let mut lab = Lab::start(WITH_POOL);
    // The second cipher never meets the pool, and goes on as in a stock kernel.
    for (suite, goes_on) in [(Tls13Aes128, false), (Tls13Chacha, true)] {
        let (address, server) = serve_once(HOST_V4, move |stream| accept(stream, suite));
        let sends = lab.run(&format!("probe retry {address} --tls {suite:?}"));
        assert_eq!(sends, format!("[false, {goes_on}]"), "{suite:?}");
        server.join().unwrap();
    }
}

#[test]
#[ignore = "make test-guest"]
fn the_scan_finds_plaintext_where_there_is_some() {
    let mut lab = Lab::start(WITH_POOL);
    let bounced = lab.find_leak(|lab| {
        let (address, server) = serve_once(HOST_V4, |stream| judge(stream, 23));
        lab.run(&format!("probe send {address} 23"));
        assert_eq!(server.join().unwrap(), Verdict::Intact);
    });
    assert!(bounced.is_some_and(|offset| !lab.pool.contains(&offset)), "{bounced:?}");

    let (address, _server) = serve_once(HOST_V4, |stream| send_all(stream, 23));
    assert_eq!(lab.run(&format!("probe receive {address} 23")), "Intact");
    assert!(lab.memory.find_in(lab.pool.clone(), MARKER).is_some());
}
