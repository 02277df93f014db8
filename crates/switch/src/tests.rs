use std::time::{Duration, Instant};

use gangway_packet::{MacAddress, Offload};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{Addresses, Exit, Port, Refusal, Switch, Tagging};

const AGE: Duration = Duration::from_secs(300);
const EVERYONE: u8 = 0xff;

fn mac(station: u8) -> [u8; 6] {
    if station == EVERYONE { [0xff; 6] } else { [2, 0, 0, 0, 0, station] }
}

fn frame(from: u8, to: u8, vlan: Option<u16>) -> Vec<u8> {
    let tag = vlan.map(|vlan| [0x8100, vlan].map(u16::to_be_bytes).concat()).unwrap_or_default();
    [&mac(to)[..], &mac(from), &tag, &[0x08, 0]].concat()
}

fn learning(number: usize) -> Port {
    let addresses = Addresses::Learned { most: 4, age: AGE };
    Port {
        number,
        vlan: None,
        addresses,
        ip_filter: None,
        is_isolated: false,
        may_send_link_local: true,
        is_wired: false,
        is_down: false,
    }
}

/// Its address is that of the station with its number.
fn fixed(number: usize) -> Port {
    with_stations(number, &[number as u8])
}

fn with_stations(number: usize, stations: &[u8]) -> Port {
    let addresses = stations.iter().map(|&station| MacAddress::new(mac(station))).collect();
    Port { addresses: Addresses::Fixed(addresses), ..learning(number) }
}

struct Lab {
    switch: Switch,
    ports: Vec<Port>,
    now: Instant,
}

impl Lab {
    /// The ports are numbered from 0, and join in reverse.
    fn new(ports: &[Port]) -> Self {
        let mut switch = Switch::default();
        ports.iter().rev().for_each(|port| switch.add(port.clone()));
        Self { switch, ports: ports.to_vec(), now: Instant::now() }
    }

    fn exits(&mut self, from: usize, frame: &[u8]) -> Result<Vec<Exit>, Refusal> {
        let mut route =
            self.switch.route(&self.ports[from], frame, &Offload::default(), self.now)?;
        Ok(std::iter::from_fn(|| self.switch.next_exit(&mut route)).collect())
    }

    fn takers(&mut self, from: usize, frame: &[u8]) -> Vec<usize> {
        self.exits(from, frame).unwrap().iter().map(|exit| exit.port).collect()
    }
}

#[test]
fn an_address_is_flooded_until_it_is_learned_and_again_once_it_has_aged() {
    let mut lab = Lab::new(&[learning(0), learning(1), learning(2), fixed(3)]);
    assert_eq!(lab.takers(0, &frame(10, 11, None)), [1, 2]);
    assert_eq!(lab.takers(1, &frame(11, EVERYONE, None)), [0, 2, 3]);
    assert_eq!(lab.takers(0, &frame(10, 11, None)), [1]);
    assert_eq!(lab.takers(1, &frame(12, 11, None)), [], "it went back out where it came in");
    assert_eq!(lab.takers(0, &frame(10, 11, Some(5))), [1, 2], "it was learned across VLANs");
    lab.now += AGE;
    assert_eq!(lab.takers(0, &frame(10, 11, None)), [1, 2]);
}

#[test]
fn a_fixed_address_is_its_ports_alone_until_it_is_released() {
    let mut lab = Lab::new(&[learning(0), learning(1), fixed(2)]);
    assert_eq!(lab.exits(2, &frame(9, 0, None)), Err(Refusal::Spoofed));
    assert_eq!(lab.exits(0, &frame(2, 0, None)), Err(Refusal::Spoofed));
    lab.switch.release_addresses(&fixed(2));
    lab.takers(0, &frame(2, EVERYONE, None));
    assert_eq!(lab.takers(1, &frame(11, 2, None)), [0]);
    lab.switch.claim_addresses(&fixed(2));
    assert_eq!(lab.takers(1, &frame(11, 2, None)), [2]);
    lab.switch.remove(2);
    assert_eq!(lab.takers(1, &frame(11, EVERYONE, None)), [0]);
}

#[test]
fn access_ports_get_their_vlan_untagged_and_trunks_get_it_tagged() {
    let access = |number, vlan| Port { vlan: Some(vlan), ..learning(number) };
    let mut lab = Lab::new(&[learning(0), access(1, 5), access(2, 5), access(3, 6)]);
    let exit = |port, tagging| Exit { port, tagging };
    assert_eq!(
        lab.exits(1, &frame(11, EVERYONE, None)),
        Ok(vec![exit(0, Tagging::Add(5)), exit(2, Tagging::Keep)])
    );
    assert_eq!(lab.exits(0, &frame(10, EVERYONE, Some(6))), Ok(vec![exit(3, Tagging::Remove)]));
    assert_eq!(lab.exits(0, &frame(10, EVERYONE, None)), Ok(vec![]));
    assert_eq!(lab.exits(1, &frame(11, EVERYONE, Some(5))), Err(Refusal::Tagged));
}

#[test]
fn frames_that_no_bridge_forwards_are_refused() {
    let mut lab = Lab::new(&[learning(0), learning(1)]);
    let pause = [&[1, 0x80, 0xc2, 0, 0, 1], &frame(10, 0, None)[6..]].concat();
    for malformed in [pause, frame(EVERYONE, 1, None), frame(10, 1, Some(5))[..16].to_vec()] {
        assert_eq!(lab.exits(0, &malformed), Err(Refusal::Malformed));
    }
    let local = [&frame(10, 1, Some(5))[..16], &[0x88, 0xb5]].concat();
    assert_eq!(lab.exits(0, &local), Err(Refusal::Local));
}

#[test]
fn another_copy_of_the_switch_follows_the_news() {
    let ports = [learning(0), learning(1), learning(2)];
    let (mut here, mut there) = (Lab::new(&ports), Lab::new(&ports));
    let mut news = || {
        here.switch
            .route(&ports[1], &frame(11, 10, None), &Offload::default(), here.now)
            .unwrap()
            .news
    };
    there.switch.learn(news().unwrap(), 1, there.now);
    assert_eq!(news(), None);
    assert_eq!(there.takers(0, &frame(10, 11, None)), [1]);
}

#[test]
fn a_shared_address_follows_its_last_sender_among_those_that_have_it() {
    let ports = [learning(0), with_stations(1, &[1, 9]), with_stations(2, &[2, 9]), fixed(3)];
    let (mut lab, mut copy) = (Lab::new(&ports), Lab::new(&ports));
    for master in [1, 2, 1] {
        let sent = frame(9, EVERYONE, None);
        let route = lab.switch.route(&ports[master], &sent, &Offload::default(), lab.now).unwrap();
        copy.switch.learn(route.news.unwrap(), master, copy.now);
        assert_eq!(
            [&mut lab, &mut copy].map(|lab| lab.takers(0, &frame(10, 9, None))),
            [[master]; 2]
        );
    }
    assert_eq!(
        [0, 3].map(|from| lab.exits(from, &frame(9, 0, None))),
        [const { Err(Refusal::Spoofed) }; 2]
    );
    lab.switch.remove(1);
    assert_eq!(lab.takers(0, &frame(10, 9, None)), [2]);
}

#[test]
fn isolated_ports_reach_only_those_that_are_not() {
    let isolated = |number| Port { is_isolated: true, ..fixed(number) };
    let mut lab = Lab::new(&[learning(0), isolated(1), isolated(2)]);
    assert_eq!(lab.takers(1, &frame(1, EVERYONE, None)), [0]);
    assert_eq!(lab.exits(1, &frame(1, 2, None)), Err(Refusal::Isolated));
    assert_eq!(lab.takers(0, &frame(10, EVERYONE, None)), [1, 2]);
}

#[test]
fn a_wire_takes_every_frame_to_its_other_end_and_still_checks_the_source() {
    let mut lab = Lab::new(&[learning(0), fixed(1)].map(|port| Port { is_wired: true, ..port }));
    for (from, to) in [(10, 11), (11, 10), (1, EVERYONE)] {
        assert_eq!(lab.takers(0, &frame(from, to, None)), [1]);
    }
    assert_eq!(lab.takers(1, &frame(1, 1, None)), [0]);
    assert_eq!(lab.exits(1, &frame(2, 10, None)), Err(Refusal::Spoofed));
}

#[test]
fn only_a_port_that_may_sends_to_the_links_own_protocols() {
    let mut lab = Lab::new(&[learning(0), Port { may_send_link_local: false, ..fixed(1) }]);
    let to = |last: u8, from| [&[1, 0x80, 0xc2, 0, 0, last], &frame(from, 0, None)[6..]].concat();
    assert_eq!(
        [0, 0x0f].map(|last| lab.exits(1, &to(last, 1))),
        [const { Err(Refusal::LinkLocal) }; 2]
    );
    assert_eq!([lab.takers(1, &to(0x10, 1)), lab.takers(0, &to(0, 10))], [[0], [1]]);
}

#[test]
fn a_flood_that_is_taken_up_again_reaches_each_port_once() {
    let mut lab = Lab::new(&[0, 1, 2, 3, 4].map(learning));
    let sent = frame(10, EVERYONE, None);
    let mut route = lab.switch.route(&lab.ports[4], &sent, &Offload::default(), lab.now).unwrap();
    let mut next = |switch: &Switch| {
        switch.resume(&mut route);
        switch.next_exit(&mut route).map(|exit| exit.port)
    };
    assert_eq!([next(&lab.switch), next(&lab.switch)], [Some(0), Some(1)]);
    lab.switch.remove(0);
    assert_eq!(next(&lab.switch), Some(2));
    lab.switch.add(learning(0));
    assert_eq!([next(&lab.switch), next(&lab.switch)], [Some(3), None]);
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_traffic_shows_a_port_another_vlan_or_another_tenants_frames(
        kinds in vec((any::<bool>(), prop::option::of(1..3u16)), 2..6),
        traffic in vec((0..6usize, 0..8u8, prop_oneof![0..8u8, Just(EVERYONE)], prop::option::of(1..3u16)), 1..200),
    ) {
        let port = |(number, &(is_fixed, vlan))| Port { vlan, ..if is_fixed { fixed(number) } else { learning(number) } };
        let ports: Vec<_> = kinds.iter().enumerate().map(port).collect();
        let mut lab = Lab::new(&ports);
        for (from, source, destination, tag) in traffic {
            let from = from % ports.len();
            let owner = |station: u8| kinds.get(usize::from(station)).filter(|kind| kind.0).map(|_| usize::from(station));
            for exit in lab.exits(from, &frame(source, destination, tag)).unwrap_or_default() {
                let to = &ports[exit.port];
                prop_assert_ne!(exit.port, from);
                prop_assert!(to.vlan.is_none() || to.vlan == ports[from].vlan.or(tag));
                prop_assert!(owner(source).is_none_or(|owner| owner == from));
                prop_assert!(owner(destination).is_none_or(|owner| owner == exit.port));
                prop_assert!(to.fixed_addresses().is_none() || [EVERYONE, exit.port as u8].contains(&destination));
            }
        }
    }
}
