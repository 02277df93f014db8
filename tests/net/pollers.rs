//! One switch across two pollers. A port's pairs alternate between them, and so do the ports.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use gangway_rig::{HOST_V4, Network, PATIENCE, wait_until};

use super::offloads::FLOWS;
use super::receive::assert_heard;
use crate::support::*;

fn start(devices: &str) -> Host {
    Host::start(&format!("{} {devices}", two_pollers()))
}

/// Checks that each flow's frames are numbered from 0 up, and keep to one queue.
#[derive(Default)]
pub struct Order {
    /// By flow: its queue, and the count of its frames.
    flows: HashMap<u16, (usize, u32)>,
    pub total: usize,
}

impl Order {
    /// Takes in what has come of the datagrams that `numbered` filled.
    pub fn collect(&mut self, nic: &mut Nic) {
        for (queue, pair) in nic.pairs.iter_mut().enumerate() {
            for frame in
                std::iter::from_fn(|| pair.try_receive()).filter(|frame| frame[12..14] == [8, 0])
            {
                let flow = u16::from_be_bytes([frame[42], frame[43]]);
                let (home, count) = self.flows.entry(flow).or_insert((queue, 0));
                assert_eq!((queue, &frame[42..48]), (*home, &numbered(flow, *count)[..6]));
                *count += 1;
                self.total += 1;
            }
        }
    }

    pub fn queues_used(&self) -> usize {
        self.flows.values().map(|(queue, _)| queue).collect::<std::collections::HashSet<_>>().len()
    }
}

fn numbered(flow: u16, number: u32) -> Vec<u8> {
    [&flow.to_be_bytes()[..], &number.to_be_bytes(), &vec![0; 12 + 20 * usize::from(flow)]].concat()
}

fn four_queues(host: &Host, socket: &str) -> Nic {
    let mut nic = Nic::with_rings(host, socket, PLAIN, 4, 1024);
    nic.pairs.iter_mut().for_each(|pair| pair.post(1024, 2048));
    nic
}

#[test]
fn flows_from_both_pollers_spread_over_the_queues_of_both_and_stay_in_order() {
    let host = start("--net socket=a.sock --net socket=b.sock");
    let mut sender = Nic::without_buffers(&host, "a.sock", PLAIN, 2);
    let mut receiver = four_queues(&host, "b.sock");
    sender.post(8, 2048);
    receiver.pairs.iter_mut().for_each(|pair| assert_heard(pair, &mut sender));

    let mut order = Order::default();
    for round in 0..100 {
        for (pair, flows) in sender.pairs.iter_mut().zip([0..32, 32..64]) {
            let frames = (8 * round..8 * round + 8)
                .flat_map(|number| flows.clone().map(move |flow| (flow, number)));
            let to_station_2 = |frame: Vec<u8>| [&mac(2), &mac(1), &frame[12..]].concat();
            let buffers: Vec<_> = frames
                .map(|(flow, number)| {
                    pair.stage(&to_station_2(datagram(1, flow, &numbered(flow, number))))
                })
                .collect();
            pair.offer(buffers);
        }
        wait_until("the round has arrived", || {
            order.collect(&mut receiver);
            order.total == 512 * (round as usize + 1)
        });
        for pair in &mut sender.pairs {
            (0..256).for_each(|_| _ = pair.tx.wait(PATIENCE).unwrap().unwrap());
        }
    }
    assert_eq!((order.queues_used(), host.drops("b")), (4, 0));
}

#[test]
fn a_sender_that_outruns_the_other_poller_loses_nothing() {
    const FRAMES: u16 = 20_000;
    let host = start("--net socket=a.sock --net socket=b.sock");
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::with_rings(&host, socket, PLAIN, 1, 32768));
    receiver.post(FRAMES, 2048);
    let buffer = sender.stage(&frame(1, 2, 1514));
    sender.offer((0..FRAMES).map(|_| buffer));
    wait_until("all are accounted for", || {
        host.counter("b", "rx_frames") + host.drops("b") == u64::from(FRAMES)
    });
    assert_eq!(host.drops("b"), 0);
}

#[test]
fn a_stalled_receiver_on_another_poller_holds_up_nobody() {
    let host = start(
        "--net socket=a.sock --net socket=stalled.sock --net socket=c.sock --net socket=d.sock",
    );
    let [mut sender, mut neighbour] =
        ["a.sock", "d.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let _stalled = Nic::without_buffers(&host, "stalled.sock", PLAIN, 1);
    for _ in 0..40 {
        let frames: Vec<_> = (0..50).map(|_| frame(1, EVERYONE, 100)).collect();
        sender.send_all(Header::default(), &frames);
        assert!(frames.iter().all(|sent| neighbour.receive() == *sent));
    }
    host.wait_for_counter("stalled", "rx_dropped_full", 2000 - 1024);
    assert_idle(&host);
}

#[test]
fn both_pollers_learn_an_address_and_offloads_cross_between_them() {
    let host = start("--net socket=a.sock --net socket=b.sock --net socket=c.sock");
    let [mut sender, mut receiver, mut bystander] =
        ["a.sock", "b.sock", "c.sock"].map(|socket| Nic::connect(&host, socket, OFFLOADS));
    let (hello, flow) = (frame(2, EVERYONE, 60), FLOWS[0]);
    receiver.send(&hello);
    assert_eq!([sender.receive(), bystander.receive()], [hello.clone(), hello]);
    let large = (Header::large(flow), flow.partial_frame(0, 20));
    sender.send_all(large.0, &[&large.1]);
    sender.send_all(Header::default(), &flow.segments(20));
    assert!(
        [receiver.receive_with_header(), receiver.receive_with_header()] == [large.clone(), large]
    );
    assert_eq!(bystander.try_receive(), None);
}

#[test]
fn no_frame_is_left_behind_for_a_poller_that_is_falling_asleep() {
    const KICKS: u64 = 500;
    // Without the cap, the first wake-up would make the spin outlast every pause.
    let host = start("--max-spin 200us --net socket=a.sock --net socket=b.sock");
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    // A poller that has to share its CPU misses some pauses, so a busy machine takes more rounds.
    wait_until("kicks show that the pauses outlast the spin", || {
        for _ in 0..3000 {
            let sent = frame(1, 2, 60);
            let until = Instant::now() + Duration::from_micros(fastrand::u64(100..300));
            while Instant::now() < until {}
            sender.send(&sent);
            assert_eq!(receiver.receive(), sent);
        }
        host.counter("a", "kicks") >= KICKS
    });
}

/// Has the host send 64 flows to a guest with four queues, which answers each flow from any of them.
pub fn assert_host_flows_stay_in_order(network: &Network, host: &Host, link: &str) {
    network.introduce(link);
    let mut nic = four_queues(host, "net.sock");
    let sockets: Vec<_> = (0..64).map(|_| UdpSocket::bind((HOST_V4, 0)).unwrap()).collect();
    let answer = |pair: &mut Pair, socket: &UdpSocket| {
        pair.send(&datagram(1, socket.local_addr().unwrap().port(), b"ok"));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(socket.recv(&mut [0; 9]).unwrap(), 2);
    };
    (0..8).for_each(|turn| answer(&mut nic.pairs[turn % 4], &sockets[0]));
    let mut order = Order::default();
    for round in 0..50 {
        for number in 8 * round..8 * round + 8 {
            for (flow, socket) in (0..).zip(&sockets) {
                socket.send_to(&numbered(flow, number), "192.0.2.2:7").unwrap();
            }
            answer(&mut nic.pairs[fastrand::usize(..4)], fastrand::choice(&sockets).unwrap());
        }
        wait_until("the round has arrived", || {
            order.collect(&mut nic);
            order.total == 512 * (round as usize + 1)
        });
    }
    assert_eq!(order.queues_used(), 4);
}

#[test]
fn a_tap_gets_a_queue_for_each_poller() {
    let network = Network::enter();
    let host = start("--net socket=net.sock --uplink tap=tap0");
    assert!(network.ip("-details link show tap0").contains("multi_queue numqueues 2"));
    assert_host_flows_stay_in_order(&network, &host, "tap0");
    drop(host);
    wait_until("the TAP is gone", || !network.ip("link").contains("tap0"));
}
