//! Which ports a frame reaches.

use gangway_rig::wait_until;

use crate::support::*;

/// Sends a frame from one port, and returns the ports that it reached.
fn reach(nics: &mut [Nic], port: usize, from: u8, to: u8) -> Vec<usize> {
    let sent = frame(from, to, 200);
    nics[port].send(&sent);
    let received = nics
        .iter_mut()
        .map(|nic| nic.try_receive().inspect(|received| assert_eq!(*received, sent)));
    received.enumerate().filter_map(|(port, received)| received.map(|_| port)).collect()
}

fn three_ports(options: [&str; 3]) -> (Host, Vec<Nic>) {
    let [a, b, c] = options;
    let host = Host::start(&format!(
        "--net socket=a.sock{a} --net socket=b.sock{b} --net socket=c.sock{c}"
    ));
    let nics =
        ["a.sock", "b.sock", "c.sock"].map(|socket| Nic::connect(&host, socket, PLAIN)).into();
    (host, nics)
}

#[test]
fn the_switch_floods_until_it_has_learned_and_follows_a_station_that_moves() {
    let (_host, mut nics) = three_ports([""; 3]);
    assert_eq!(reach(&mut nics, 0, 1, 2), [1, 2]);
    assert_eq!(reach(&mut nics, 1, 2, 1), [0]);
    assert_eq!(reach(&mut nics, 0, 1, 2), [1]);
    assert_eq!(reach(&mut nics, 0, 1, EVERYONE), [1, 2]);
    assert_eq!(reach(&mut nics, 0, 9, 1), [0; 0], "a frame never goes back where it came from");
    assert_eq!(reach(&mut nics, 2, 2, 1), [0]);
    assert_eq!(reach(&mut nics, 0, 1, 2), [2]);
}

#[test]
fn a_port_forgets_its_stations_when_its_vmm_leaves() {
    let (host, mut nics) = three_ports([""; 3]);
    reach(&mut nics, 2, 3, EVERYONE);
    assert_eq!(reach(&mut nics, 0, 1, 3), [2]);
    nics.pop();
    wait_until("the port is free", || host.device("c")["connected"] == false);
    assert_eq!(reach(&mut nics, 0, 1, 3), [1]);
    host.wait_for_counter("c", "rx_dropped_offline", 1);
}

#[test]
fn a_fixed_address_is_the_ports_only_one_and_nobody_elses() {
    let (host, mut nics) = three_ports([",mac=02:00:00:00:00:01", "", ""]);
    assert_eq!(reach(&mut nics, 1, 2, 1), [0], "it need not be learned");
    assert_eq!(reach(&mut nics, 0, 7, 2), [0; 0]);
    assert_eq!(reach(&mut nics, 2, 1, 2), [0; 0]);
    assert_eq!(reach(&mut nics, 1, 2, 1), [0]);
    assert_eq!(reach(&mut nics, 0, 1, 2), [1]);
    host.wait_for_counter("a", "tx_dropped_spoofed", 1);
    host.wait_for_counter("c", "tx_dropped_spoofed", 1);
}

#[test]
fn switches_are_separate() {
    let (_host, mut nics) = three_ports([",switch=red", "", ",switch=red"]);
    assert_eq!(reach(&mut nics, 0, 1, EVERYONE), [2]);
    assert_eq!(reach(&mut nics, 1, 2, 1), [0; 0]);
}

#[test]
fn what_is_no_frame_is_dropped_and_counted() {
    let (host, mut nics) = three_ports([""; 3]);
    nics[0].send_all(
        Header::default(),
        &[vec![], vec![2; 13], frame(EVERYONE, 2, 60), frame(1, 2, 70_000)],
    );
    assert_eq!(nics[1].try_receive(), None);
    host.wait_for_counter("a", "tx_dropped_malformed", 4);
    assert_eq!(reach(&mut nics, 0, 1, 2), [1, 2]);
}
