//! `gangway-guest doctor`, beside what the guest really bounces.

use gangway_probe::Suite::Tls13Aes128;
use gangway_rig::{Guest, GuestConfig, HOST_V4, Sharing};

use super::lab::*;
use super::{disks, tls};

/// Takes each subject, and how the verdict on it starts.
#[track_caller]
pub fn assert_finds(guest: &mut Guest, findings: &[(&str, &str)]) {
    let report = guest.run("PATH=/sbin:/usr/sbin:$PATH; gangway-guest doctor || true");
    for (subject, verdict) in findings {
        let line = format!("{subject}: {verdict}");
        assert!(report.lines().any(|it| it.starts_with(&line)), "no '{line}' in:\n{report}");
    }
}

#[test]
#[ignore = "make test-guest"]
fn it_names_what_keeps_a_volume_from_the_pool() {
    let (mut lab, volume) = (Lab::start(WITH_POOL), "vda, volume secret");
    assert_finds(&mut lab.guest, &[("vda", "no zero-copy, because dm-crypt does not use it")]);
    lab.run("echo \"0 $(blockdev --getsz /dev/vda) linear /dev/vda 0\" | dmsetup create lower");
    disks::format(&mut lab.guest, "/dev/mapper/lower", "");
    assert_finds(&mut lab.guest, &[(volume, "no zero-copy, because another layer")]);
    lab.run("cryptsetup close secret; dmsetup remove lower");
    for (flags, verdict) in [
        ("--cipher aes-cbc-plain64", "no zero-copy, because its cipher's driver"),
        ("--cipher aes-xts-benbi", "no zero-copy, because its IV mode"),
        ("--integrity hmac-sha256 --integrity-no-wipe", "no zero-copy, because integrity"),
        ("", "ready"),
    ] {
        lab.run("cryptsetup close secret || true");
        disks::format(&mut lab.guest, "/dev/vda", flags);
        assert_finds(&mut lab.guest, &[(volume, verdict)]);
    }
    disks::assert_zero_copy(&mut lab, "as the doctor says");
    assert_finds(&mut lab.guest, &[(volume, "zero-copy")]);
    lab.run(&format!("echo 0 >{POOL}/crypt/max_bytes"));
    assert_finds(&mut lab.guest, &[(volume, "no zero-copy, because its cap is 0")]);
}

#[test]
#[ignore = "make test-guest, with an older CPU"]
fn it_names_what_keeps_an_interface_from_the_pool() {
    let [sending, receiving] = ["eth0, sending", "eth0, receiving"];
    let mut lab = Lab::start(GuestConfig { net_properties: FIT_FOR_XDP, ..WITH_POOL });
    assert_finds(&mut lab.guest, &[(sending, "ready"), (receiving, "zero-copy")]);
    tls::upload(&mut lab, HOST_V4, Tls13Aes128, MIB, "sendmsg");
    assert_finds(&mut lab.guest, &[(sending, "zero-copy")]);
    lab.run(
        "/sbin/ip link add br0 type bridge; /sbin/ip link set eth0 master br0; \
         probe xdp $(cat /sys/class/net/eth0/ifindex) >/tmp/said & until test -s /tmp/said; do sleep 0.1; done",
    );
    let causes = [
        (sending, "no zero-copy, because it is part of br0"),
        (receiving, "no zero-copy, because an XDP"),
    ];
    assert_finds(&mut lab.guest, &causes);

    let mut lab =
        Lab::start(GuestConfig { cpu: PLAIN_CPU, net_properties: ",mrg_rxbuf=off", ..WITH_POOL });
    let causes = [
        (sending, "no zero-copy, because no AES-GCM"),
        (receiving, "no zero-copy, because the device has no merg"),
    ];
    assert_finds(&mut lab.guest, &causes);
    let mut lab = Lab::start(GuestConfig { sharing: Sharing::All, ..WITH_POOL });
    assert_finds(&mut lab.guest, &[(sending, "no zero-copy, because the device is set up for")]);
}
