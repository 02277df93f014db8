//! AF_XDP uplinks, on a veth pair with the host's own network stack at its far end.

use gangway_rig::{Guest, GuestConfig, HOST_V4, HOST_V6, Network, command, run, wait_until};

use super::pollers::assert_host_flows_stay_in_order;
use crate::support::*;

const DEVICES: &str = "--net socket=net.sock --uplink xdp=nic0";

fn cable(queues: usize) -> Network {
    let network = Network::enter();
    network.lay_cable(queues);
    network
}

fn is_taken(network: &Network) -> [bool; 2] {
    let link = network.ip("-details link show nic0");
    [link.contains("prog/xdp"), link.contains("promiscuity 1")]
}

#[test]
fn a_nic_is_given_back_however_the_daemon_ends_and_can_be_taken_again_at_once() {
    let (network, directory) = (cable(1), scratch());
    let killed = gangway_rig::Daemon::start(BINARY.as_ref(), directory.path(), DEVICES);
    assert_eq!(is_taken(&network), [true; 2]);
    drop(killed);
    let host = Host::start(DEVICES);
    assert_echoes(&network, &host, "far0");
    drop(host);
    assert_eq!(is_taken(&network), [false; 2]);
}

#[test]
fn every_queue_of_a_nic_is_served_however_many_pollers_there_are() {
    for (queues, pollers) in [(3, String::new()), (3, two_pollers()), (1, two_pollers())] {
        let network = cable(queues);
        assert_host_flows_stay_in_order(
            &network,
            &Host::start(&format!("{pollers} {DEVICES}")),
            "far0",
        );
    }
}

#[test]
fn a_guest_gets_the_wires_segments_merged_and_its_large_frames_are_cut() {
    let network = cable(2);
    let host = Host::start(&format!("{PORT} --uplink xdp=nic0"));
    network.configure("far0");
    let mut guest = Guest::boot(host.directory.path(), NET);
    assert_idle(&host);
    for address in [HOST_V4, HOST_V6] {
        let before = host.counter("net", "merged_segments");
        network.download(&mut guest, address, 8 * MIB);
        assert!(host.counter("net", "merged_segments") > before);
        network.upload(&mut guest, address, 8 * MIB);
    }
    assert!(host.counter("nic0", "rx_frames") > host.counter("net", "tx_frames"));
    assert_eq!(host.counter("nic0", "rx_dropped_unfit"), 0);
    assert_no_faults(&host);
}

#[test]
fn what_cannot_be_an_uplink_is_refused_with_the_cause() {
    let network = cable(1);
    let host = Host::start(DEVICES);
    let assert_refuses = |name, cause| {
        assert_refused(host.directory.path(), &format!("serve --uplink xdp={name}"), cause)
    };
    assert_refuses("nic0", "it has an XDP program or an AF_XDP socket already");
    assert_refuses("nic1", "there is no such interface");
    network.ip("link add nic1 mtu 9000 type veth");
    assert_refuses("nic1", "its MTU of 9000 is too large");
}

#[test]
fn a_frame_over_the_mtu_or_for_a_nic_that_is_down_or_gone_is_counted_and_harms_nothing() {
    let network = cable(1);
    let host = Host::start(DEVICES);
    let mut nic = Nic::connect(&host, "net.sock", PLAIN);
    nic.send(&frame(2, 1, 1600));
    host.wait_for_counter("nic0", "rx_dropped_unfit", 1);
    let mut send_until = |counter| {
        let before = host.counter("nic0", counter);
        wait_until(counter, || {
            nic.send(&frame(2, 1, 60));
            host.counter("nic0", counter) > before
        });
    };
    network.ip("link set nic0 down");
    send_until("rx_dropped_offline");
    assert_idle(&host);
    network.ip("link set nic0 up");
    send_until("rx_frames");
    network.ip("link delete nic0");
    send_until("rx_dropped_offline");
    host.wait_for_log("the interface is gone");
    assert_idle(&host);
}

/// No NIC that a test can make on the host has combined channels, but a guest's virtio-net does. It
/// also takes the program in its driver, which needs `guest-offloads=off`.
#[test]
fn a_daemon_in_a_guest_runs_native_xdp_on_every_combined_channel() {
    let (network, directory) = (Network::enter(), scratch());
    let program = directory.path().join("program.img");
    run(command("strip", "-o").arg(&program).arg(BINARY));
    let program = std::fs::File::options().write(true).open(program).unwrap();
    program.set_len(program.metadata().unwrap().len().next_multiple_of(512)).unwrap();
    let devices = "--blk socket=program.sock,path=program.img --uplink tap=tap0 \
                   --net socket=net.sock,guest-offloads=off";
    let host = Host::start_in(directory, devices);
    network.configure("tap0");
    let config = GuestConfig { disks: &["program.sock"], ..NET };
    let mut guest = Guest::boot(host.directory.path(), config);
    guest.run(
        "cat /dev/vda >/bin/gangway; chmod +x /bin/gangway; modprobe tun; ip address flush eth0; \
         gangway serve --control /run/control.sock --uplink xdp=eth0 --uplink tap=inner >/run/log 2>&1 & \
         until grep -q ready /run/log; do cat /run/log; kill -0 $!; sleep 0.1; done; \
         ip address add 192.0.2.2/24 dev inner",
    );
    // Each connection is hashed to one of the two queues.
    (0..16).for_each(|_| network.download(&mut guest, HOST_V4, 100_000));
    assert_eq!(guest.checksum_errors(), 0);
}
