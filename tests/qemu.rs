//! Stock Linux guests under QEMU, with `iommu_platform=on` and every buffer bounced.

use gangway_rig::{Guest, GuestConfig, HOST_V4, HOST_V6};

use crate::support::*;

#[test]
fn disks_and_the_network_work_before_and_after_a_reboot() {
    let (network, host) = with_uplink(
        "--blk socket=large.sock,path=large.img,serial=the-serial \
         --blk socket=small.sock,path=disk.img,direct=off \
         --net socket=net.sock,mac=52:54:00:00:00:02",
    );
    let mut guest = Guest::boot(
        host.directory.path(),
        GuestConfig { disks: &["large.sock", "small.sock"], ..NET },
    );
    assert_idle(&host);
    assert_eq!(guest.run("cat /sys/block/vda/serial"), "the-serial");
    assert_eq!(guest.run("ls /sys/block/vda/mq | xargs"), "0 1");
    assert_eq!(guest.run("ls /sys/class/net/eth0/queues | xargs"), "rx-0 rx-1 tx-0 tx-1");
    for device in ["block/vda", "class/net/eth0"] {
        // Indirect descriptors, EVENT_IDX, VERSION_1 and ACCESS_PLATFORM.
        assert_eq!(guest.run(&format!("cut -c 29,30,33,34 /sys/{device}/device/features")), "1111");
    }

    guest.verify_disk("vda", 64);
    guest.verify_disk("vdb", 8);
    assert!(
        guest.bounced_bytes() >= 2 * 72 * MIB as u64,
        "the guest must bounce as a confidential one does"
    );
    assert!(host.counter("large", "flushes") > 0);
    network.download(&mut guest, HOST_V4, MIB);

    guest.reboot();
    guest.reverify_disk("vda", 64);
    guest.verify_disk("vdb", 8);
    network.download(&mut guest, HOST_V4, MIB);
    network.upload(&mut guest, HOST_V4, MIB);

    // QEMU is killed, and another takes its place.
    drop(guest);
    Guest::boot(host.directory.path(), GuestConfig { disks: &["large.sock"], ..NET })
        .reverify_disk("vda", 64);
    assert_no_faults(&host);
}

#[test]
fn tcp_arrives_intact_both_ways_in_large_frames_and_in_merged_ones() {
    let (network, host) = with_uplink(PORT);
    let mut guest = Guest::boot(host.directory.path(), NET);
    for address in [HOST_V4, HOST_V6] {
        network.download(&mut guest, address, 8 * MIB);
        network.upload(&mut guest, address, 8 * MIB);
    }
    for side in ["net", "tap0"] {
        // The count includes the acknowledgements, so only TSO can bring the mean above the MTU.
        assert!(
            host.counter(side, "tx_bytes") / host.counter(side, "tx_frames") > 1514,
            "{}",
            host.device(side)
        );
    }

    network.forbid_large_frames("tap0");
    for address in [HOST_V4, HOST_V6] {
        let before = host.counter("net", "merged_segments");
        network.download(&mut guest, address, 8 * MIB);
        assert!(
            host.counter("net", "merged_segments") > before,
            "nothing from {address} was merged"
        );
    }
    assert_no_faults(&host);
}

#[test]
fn two_guests_talk_though_one_has_no_offloads() {
    let host = Host::start(
        "--net socket=net.sock,mac=52:54:00:00:00:02 --net socket=bare.sock,mac=52:54:00:00:00:03",
    );
    let net_properties = ",mrg_rxbuf=off,event_idx=off,indirect_desc=off,\
                          csum=off,host_tso4=off,host_tso6=off,host_ecn=off,\
                          guest_csum=off,guest_tso4=off,guest_tso6=off,guest_ecn=off";
    let bare = GuestConfig { number: 3, net: Some("bare.sock"), net_properties, ..NET };
    let mut guests = [NET, bare].map(|config| Guest::boot(host.directory.path(), config));
    for (port, (from, to, address)) in (5000..).zip([
        (0, 1, "192.0.2.2"),
        (1, 0, "192.0.2.3"),
        (0, 1, "2001:db8::2"),
        (1, 0, "2001:db8::3"),
    ]) {
        let sent = guests[from].make_data(4 * MIB);
        guests[from].qemu.say(&format!("nc -l -p {port} -e cat /tmp/data"));
        guests[to].run(&format!("until nc {address} {port} >/tmp/data; do sleep 0.1; done"));
        let received = guests[to].run("sha256sum </tmp/data");
        guests[from].finish();
        assert_eq!(received, sent);
    }
    // This guest checks every checksum itself.
    assert_eq!(guests[1].checksum_errors(), 0);
    assert!(
        host.counter("bare", "rx_frames") > host.counter("net", "tx_frames"),
        "large frames were cut up"
    );
    assert!(host.counter("net", "merged_segments") > 0);
    assert_no_faults(&host);
}

#[test]
fn merged_frames_reach_a_guest_that_has_no_mergeable_buffers() {
    let (network, host) = with_uplink(PORT);
    network.forbid_large_frames("tap0");
    let config = GuestConfig { net_properties: ",mrg_rxbuf=off", ..NET };
    network.download(&mut Guest::boot(host.directory.path(), config), HOST_V4, 8 * MIB);
    assert!(host.counter("net", "merged_segments") > 0);
    assert_eq!(host.counter("net", "rx_dropped_unfit"), 0);
}

#[test]
fn a_device_behind_a_viommu_is_refused_by_name() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    let config =
        GuestConfig { disks: &["disk.sock"], net: None, machine: "-device intel-iommu", ..NET };
    let _guest = Guest::launch(host.directory.path(), config);
    host.wait_for_log("remove the vIOMMU");
}
