//! The pool itself: absent, capped, empty, and used from modules.

use gangway_probe::Suite::*;
use gangway_rig::{GuestConfig, HOST_V4, Image, Sharing, serve_once};

use super::lab::*;
use super::{disks, tls};

#[test]
#[ignore = "make test-guest"]
fn without_a_pool_everything_is_bounced() {
    let mut lab = Lab::start(WITHOUT_POOL);
    disks::format(&mut lab.guest, "/dev/vda", "");
    disks::assert_bounced(&mut lab, "no pool");
    let percentages = tls::both_ways(&mut lab, HOST_V4, Tls13Aes128, "no pool");
    assert!(percentages.iter().all(|&percent| percent >= 100.0), "{percentages:?}");
    assert_eq!([lab.counter("size_bytes"), lab.counter("copied_bytes")], [0, 0]);
}

#[test]
#[ignore = "make test-guest"]
fn a_size_that_cannot_be_had_is_reported_and_the_guest_goes_on() {
    for (parameters, complaint) in [
        ("shpool=1T shpool.rx=1", "shpool: cannot reserve"),
        ("shpool=32Q shpool.rx=1", "Malformed early option 'shpool'"),
        ("shpool=32M elfcorehdr=0xa0000", "shpool: not for kdump kernels"),
    ] {
        let mut lab = Lab::start(GuestConfig { parameters, ..WITH_POOL });
        assert!(lab.run("dmesg | grep shpool").contains(complaint));
        assert_eq!(lab.counter("size_bytes"), 0);
        tls::download(&mut lab, HOST_V4, Tls13Aes128, MIB, "");
    }
}

#[test]
#[ignore = "make test-guest"]
fn the_pool_works_without_the_simulation() {
    let mut lab = Lab::start(GuestConfig { sharing: Sharing::Bounced, ..WITH_POOL });
    let cost = lab.measure(|lab| {
        tls::upload(lab, HOST_V4, Tls13Aes128, 4 * MIB, "sendmsg");
        tls::download(lab, HOST_V4, Tls13Aes128, 4 * MIB, "");
    });
    assert!(cost.bounced + cost.copied <= 8 * MIB / 50, "{cost:?}");
    // Here the scan covers private memory too, so it must find the probe's own copy.
    assert!(lab.find_leak(|_| ()).is_some());
}

#[test]
#[ignore = "make test-guest"]
fn each_user_is_held_to_its_cap() {
    let mut lab = Lab::start(WITH_POOL);
    assert_eq!([lab.counter("size_bytes"), lab.counter("tls/max_bytes")], [POOL_LEN, POOL_LEN / 2]);
    for bad in ["33M", "many", "1M1", "-1", "''"] {
        lab.run(&format!("if echo {bad} >{POOL}/tls/max_bytes; then false; fi"));
    }

    // A peer that does not read makes the socket hold all that it may.
    lab.run(&format!(
        "echo 128K >{POOL}/tls/max_bytes; echo 4096 4194304 4194304 >/proc/sys/net/ipv4/tcp_wmem"
    ));
    let (address, server) = serve_once(HOST_V4, |stream| tls::accept(stream, Tls13Aes128));
    lab.run(&format!(
        "probe send {address} {} --tls Tls13Aes128 --piece 16384 >/dev/null 2>&1 &",
        16 * MIB
    ));
    let stalled = server.join().unwrap();
    gangway_rig::wait_until("kTLS is refused", || lab.counter("tls/misses") > 100);
    assert!(lab.counter("tls/used_bytes") <= 128 << 10);
    disks::format(&mut lab.guest, "/dev/vda", "");
    disks::assert_zero_copy(&mut lab, "beside a stalled socket");
    assert_eq!(gangway_probe::judge(stalled, 16 * MIB), gangway_probe::Verdict::Intact);
}

#[test]
#[ignore = "make test-guest"]
fn an_empty_pool_only_makes_the_guest_bounce() {
    // The two receive rings alone want all of it.
    let mut lab = Lab::start(GuestConfig { parameters: "shpool=2M shpool.rx=1", ..WITH_POOL });
    lab.run(&format!("for cap in {POOL}/*/max_bytes; do echo 2M >$cap; done"));
    disks::format(&mut lab.guest, "/dev/vda", "");
    lab.measure_secret(|lab| {
        lab.run(
            "(for round in 1 2 3 4; do dd if=/tmp/plain of=/dev/mapper/secret bs=4M oflag=direct; \
             dd if=/dev/mapper/secret bs=4M count=4 iflag=direct | cmp /tmp/plain; done; \
             echo intact >/tmp/disk) 2>/dev/null &",
        );
        for _ in 0..3 {
            tls::download(lab, HOST_V4, Tls13Aes128, 8 * MIB, "");
            tls::upload(lab, HOST_V4, Tls13Aes128, 8 * MIB, "sendmsg");
        }
        lab.run("until test -s /tmp/disk; do sleep 0.1; done");
    });
    // These two want more than there is, whatever the timing.
    for user in ["crypt", "rx"] {
        let [misses, taken] =
            ["misses", "allocated_bytes"].map(|name| lab.counter(&format!("{user}/{name}")));
        assert!(misses > 0 && taken > 0, "{user} took {taken} bytes and missed {misses} times");
    }
}

#[test]
#[ignore = "make test-guest"]
fn a_cpu_that_goes_offline_takes_no_page_with_it() {
    let config = GuestConfig { parameters: "shpool=2M", ..WITH_POOL };
    let mut lab = Lab::start(config);
    lab.run(&format!("echo 2M >{POOL}/crypt/max_bytes"));
    disks::format(&mut lab.guest, "/dev/vda", "");
    let read = "dd if=/dev/mapper/secret of=/dev/null iflag=direct";
    lab.run(&format!("taskset 2 {read} bs=128k count=8; taskset 2 {read} bs=4k count=1"));
    lab.run("echo 0 >/sys/devices/system/cpu/cpu1/online");
    // Reads take their pages as they are submitted, so this one wants the whole pool at once.
    let misses = lab.counter("crypt/misses");
    lab.run(&format!("{read} bs=2016k count=1"));
    assert_eq!(lab.counter("crypt/misses"), misses);
}

#[test]
#[ignore = "make test-guest"]
fn the_users_work_as_modules() {
    let mut lab = Lab::start(GuestConfig { image: Image::Modular, ..WITH_POOL });
    disks::format(&mut lab.guest, "/dev/vda", "");
    disks::assert_zero_copy(&mut lab, "as a module");
    tls::assert_zero_copy(&mut lab, HOST_V4, Tls13Aes128, "as modules");
    lab.run("cryptsetup close secret; rmmod dm_crypt; rmmod virtio_net; until rmmod tls; do sleep 0.1; done");
}
