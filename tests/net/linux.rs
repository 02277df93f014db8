//! What only a real guest's network stack can show.

use gangway_rig::{Guest, GuestConfig, HOST_V4, HOST_V6, Network};

use crate::support::*;

#[test]
fn a_guest_that_routes_merged_frames_sends_on_segments_that_are_intact() {
    let network = Network::enter();
    let host = Host::start(&format!(
        "{PORT} --net socket=far.sock,mac=52:54:00:00:00:03 --uplink tap=tap0"
    ));
    network.configure("tap0");
    network.forbid_large_frames("tap0");
    // The router cuts the merged frames up itself, and the far guest checks every checksum.
    let net_properties = ",csum=off,host_tso4=off,host_tso6=off,host_ecn=off";
    let mut router = Guest::boot(host.directory.path(), GuestConfig { net_properties, ..NET });
    let net_properties = ",guest_csum=off,guest_tso4=off,guest_tso6=off,guest_ecn=off";
    let far = GuestConfig { number: 3, net: Some("far.sock"), net_properties, ..NET };
    let mut far = Guest::boot(host.directory.path(), far);
    router.run("cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding");
    for version in ["ipv4/conf/all", "ipv4/conf/tap0", "ipv6/conf/tap0"] {
        network.set(&format!("{version}/accept_redirects"), "0");
    }
    network.ip("route add 192.0.2.3 via 192.0.2.2");
    network.ip("route add 2001:db8::3 via 2001:db8::2");

    for address in [HOST_V4, HOST_V6] {
        let before = host.counter("net", "merged_segments");
        network.download(&mut far, address, 4 * MIB);
        assert!(host.counter("net", "merged_segments") > before, "{address}");
    }
    assert_eq!(far.checksum_errors(), 0);
    assert_eq!(
        router.run("awk '/^Ip: [0-9]/ { print $(NF - 2) }' /proc/net/snmp"),
        "0",
        "FragFails"
    );
    assert!(host.counter("far", "rx_bytes") / host.counter("far", "rx_frames") <= 1514);
    assert_no_faults(&host);
}

#[test]
fn a_stock_guest_gets_large_frames_read_in_place_and_segments_merged_in_place() {
    for machine in ["", "-global virtio-device.packed=on"] {
        let (network, host) = with_uplink(PORT);
        let mut guest = Guest::boot(host.directory.path(), GuestConfig { machine, ..NET });
        for counter in ["read_in_place", "merged_in_place"] {
            for address in [HOST_V4, HOST_V6] {
                let before = host.counter("net", counter);
                network.download(&mut guest, address, 4 * MIB);
                assert!(host.counter("net", counter) > before, "{counter}, {address}");
            }
            network.forbid_large_frames("tap0");
        }
        assert_eq!(guest.checksum_errors(), 0);
        assert_no_faults(&host);
    }
}

#[test]
fn jumbo_frames_reach_a_guest_and_come_back() {
    let (network, host) = with_uplink(PORT);
    network.ip("link set tap0 mtu 9000");
    network.forbid_large_frames("tap0");
    let config = GuestConfig { net_properties: ",host_mtu=9000", ..NET };
    let mut guest = Guest::boot(host.directory.path(), config);
    assert_eq!(guest.run("cat /sys/class/net/eth0/mtu"), "9000");
    network.download(&mut guest, HOST_V4, 8 * MIB);
    assert!(host.counter("tap0", "tx_bytes") / host.counter("tap0", "tx_frames") > 4500);
    network.upload(&mut guest, HOST_V6, 8 * MIB);
    assert_eq!(
        host.drops("net"),
        host.counter("net", "rx_dropped_offline") + host.counter("net", "rx_dropped_full")
    );
}

#[test]
fn a_tenant_switches_merging_off_and_on_with_its_own_tool() {
    let (network, directory) = (Network::enter(), scratch());
    pack_tool(directory.path());
    let devices = format!("{TOOL_DISK} {PORT},coalesce-max-hold=2ms --uplink tap=tap0");
    let host = Host::start_in(directory, &devices);
    network.configure("tap0");
    network.forbid_large_frames("tap0");
    let mut guest =
        Guest::boot(host.directory.path(), GuestConfig { disks: &["tool.sock"], ..NET });
    unpack_tool(&mut guest);

    let limits = "limits: on, 64 segments, hold 2000us";
    let streams = "\nstreams: held up to 1000us, or 2000us while this guest is behind";
    for (arguments, rules, streams, merges) in [
        ("", "on, 64 segments, hold 50us", streams, true),
        ("off", "off, 64 segments, hold 50us", streams, false),
        ("on --segments 8 --hold 1ms", "on, 8 segments, hold 1000us", "", true),
    ] {
        let output = guest.run(&format!("gangway-guest coalesce eth0 {arguments}"));
        assert_eq!(output, format!("rules:  {rules}\n{limits}{streams}"));
        let before = host.counter("net", "merged_frames");
        network.download(&mut guest, HOST_V4, 2 * MIB);
        assert_eq!(host.counter("net", "merged_frames") > before, merges, "{arguments}");
    }
    assert_eq!(
        guest.run("! gangway-guest coalesce eth0 --hold 3ms"),
        "gangway-guest: eth0: nothing changed, because the host's limits are: on, 64 segments, hold 2000us"
    );
}
