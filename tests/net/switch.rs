//! Which ports a frame reaches.

use gangway_rig::wait_until;

use crate::support::*;

/// Sends a frame from one port, and returns the ports that it reached.
pub fn reach(nics: &mut [Nic], port: usize, from: u8, to: u8) -> Vec<usize> {
    let sent = frame(from, to, 200);
    nics[port].send(&sent);
    let received = nics
        .iter_mut()
        .map(|nic| nic.try_receive().inspect(|received| assert_eq!(*received, sent)));
    received.enumerate().filter_map(|(port, received)| received.map(|_| port)).collect()
}

pub fn three_ports(options: [&str; 3]) -> (Host, Vec<Nic>) {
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
    let cut_in_its_tag = tagged(5, &frame(1, 2, 60))[..17].to_vec();
    let pause = [&[0x01, 0x80, 0xc2, 0, 0, 1], &frame(1, 2, 60)[6..]].concat();
    nics[0].send_all(
        Header::default(),
        &[vec![], vec![2; 13], frame(EVERYONE, 2, 60), frame(1, 2, 70_000), cut_in_its_tag, pause],
    );
    assert_eq!(nics[1].try_receive(), None);
    host.wait_for_counter("a", "tx_dropped_malformed", 6);
    assert_eq!(reach(&mut nics, 0, 1, 2), [1, 2]);
}

#[test]
fn a_port_with_a_fixed_address_sees_no_frames_for_unknown_ones() {
    let (_host, mut nics) = three_ports(["", ",mac=02:00:00:00:00:02", ""]);
    assert_eq!(reach(&mut nics, 0, 1, 9), [2]);
    assert_eq!(reach(&mut nics, 0, 1, EVERYONE), [1, 2]);
}

#[test]
fn only_a_port_that_could_pose_as_another_gets_a_warning() {
    let (host, _nics) = three_ports([",mac=02:00:00:00:00:01", "", ",switch=alone"]);
    let log = host.process.log();
    let [warning] = log.lines().filter(|line| line.contains("can pose")).collect::<Vec<_>>()[..]
    else {
        panic!("{log}")
    };
    assert!(warning.contains("b: shares the switch default and has no mac="));
}

#[test]
fn a_port_learns_up_to_its_cap_and_again_once_its_addresses_have_aged() {
    let (_host, mut nics) = three_ports(["", ",max-macs=2", ",max-macs=1,mac-age=1s"]);
    (11..14).for_each(|station| _ = reach(&mut nics, 1, station, EVERYONE));
    assert_eq!(reach(&mut nics, 2, 21, 12), [1]);
    assert_eq!(reach(&mut nics, 0, 1, 13), [1, 2]);
    wait_until("the silent address is forgotten", || reach(&mut nics, 0, 1, 21) == [1, 2]);
    wait_until("there is room for another", || {
        reach(&mut nics, 2, 22, 1) == [0] && reach(&mut nics, 0, 1, 22) == [2]
    });
    assert_eq!(reach(&mut nics, 0, 1, 11), [1]);
}

#[test]
fn no_frame_slips_through_in_a_run_of_good_ones() {
    let (host, mut nics) = three_ports([",mac=02:00:00:00:00:01", ",mac=02:00:00:00:00:02", ""]);
    let (mut buffers, mut expected) = (Vec::new(), [Vec::new(), Vec::new()]);
    for number in 0..60 {
        let (from, to, len) = match number % 20 {
            4 => (9, 2, 60),
            9 => (1, 3, 60),
            // More than one receive buffer.
            13 => (1, 2, 9000),
            _ => (1, 2, 14 + 23 * number),
        };
        let sent = frame(from, to, len);
        let buffer = nics[0].stage(&sent);
        match number % 20 {
            // An offload that the sender has not negotiated.
            17 => nics[0].memory.write(buffer.address, &[1]).unwrap(),
            _ if from == 1 => expected[usize::from(to) - 2].push(sent),
            _ => {}
        }
        buffers.push(buffer);
    }
    nics[0].offer(buffers);
    host.wait_for_counter("a", "tx_frames", 54);
    for (nic, frames) in nics[1..].iter_mut().zip(expected) {
        frames.into_iter().for_each(|sent| assert_eq!(nic.receive(), sent));
        assert_eq!(nic.try_receive(), None);
    }
    assert_eq!(host.counter("a", "tx_dropped_spoofed"), 3);
    assert_eq!(host.counter("a", "tx_dropped_malformed"), 3);
    assert_eq!(host.counter("b", "rx_frames"), 51);
}
