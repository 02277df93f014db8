//! A TAP that reads straight into the one guest on its switch, and shows it nobody else's frames.

use gangway_pmd::raw::Buffer;
use gangway_rig::tap::{Sender, Tap};
use gangway_rig::{Network, Process, command, wait_until};
use rustix::process::Signal;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MQ;

use super::in_place::{prelude, pushed, receive_segments, receiver, traffic};
use super::offloads::FLOWS;
use crate::support::*;

const UPLINK: &str = "--uplink tap=tap0";
const PORT: &str = "--net socket=b.sock,mac=02:00:00:00:00:02,coalesce-hold=1s";
const SECRET: &[u8] = b"another tenant's";

fn large(flow: Flow) -> (Header, Vec<u8>) {
    (Header::large(flow), flow.partial_frame(0, 60))
}

/// A large frame for station 3.
pub fn foreign() -> (Header, Vec<u8>) {
    let (header, mut frame) = large(FLOWS[0]);
    frame[..6].copy_from_slice(&mac(3));
    frame[5000..][..SECRET.len()].copy_from_slice(SECRET);
    (header, frame)
}

/// Sends large frames until one of them is read in place.
pub fn await_fast_path(host: &Host, wire: &mut Sender, nic: &mut Nic) {
    let (before, sent) = (host.counter("b", "read_in_place"), large(FLOWS[0]));
    wait_until("a frame is read in place", || {
        wire.send_one(sent.0, &sent.1);
        assert!(nic.receive_with_header() == sent);
        host.counter("b", "read_in_place") > before
    });
}

/// Returns the number of the queue too.
fn receive_on_either(nic: &mut Nic) -> (usize, (Header, Vec<u8>)) {
    let mut arrival = None;
    wait_until("a frame arrives", || {
        arrival = (0..2).find_map(|at| Some((at, nic.pairs[at].try_receive_with_header()?)));
        arrival.is_some()
    });
    arrival.unwrap()
}

fn has_secret(nic: &Nic, buffers: Buffer) -> bool {
    memchr::memmem::find(&read(&nic.memory, buffers.address, buffers.len), SECRET).is_some()
}

#[test]
fn any_mix_of_frames_arrives_whole() {
    let network = Network::enter();
    let tap = Tap::new(&network);
    for (port, buffer_len) in [(PORT, 1536), ("--net socket=b.sock,coalesce-hold=1s", 4095)] {
        let host = Host::start(&format!("{UPLINK} {port}"));
        let mut wire = tap.sender(&[]).unwrap();
        let (mut nic, _) = receiver(&host, "b.sock", OFFLOADS, buffer_len);
        await_fast_path(&host, &mut wire, &mut nic);
        let mut random = fastrand::Rng::with_seed(buffer_len.into());
        for round in 0..150 {
            let mut frames = traffic(&mut random);
            frames.iter().for_each(|frame| wire.send_one(Header::default(), frame));
            if random.bool() {
                // The last stays open, and a large frame comes in the place of the next segment.
                let (flow, count) = (FLOWS[random.usize(..2)], random.usize(2..60));
                wire.send_one(Header::default(), &flow.frame(0, 1));
                for _ in 0..2 {
                    wire.send_one(Header::large(flow), &flow.partial_frame(0, count));
                }
                frames.extend(
                    [flow.segments(1), flow.segments(count), flow.segments(count)].concat(),
                );
            }
            assert!(receive_segments(&mut nic, frames.len()) == frames, "round {round}");
        }
        assert!(host.counter("b", "read_in_place") > 50);
        assert!(host.counter("b", "merged_in_place") > host.counter("b", "merged_segments") / 3);
        assert_eq!(host.drops("b") + host.drops("tap0"), 0);
    }
}

#[test]
fn a_frame_that_lands_in_the_wrong_queue_still_reaches_its_flows_own() {
    let network = Network::enter();
    let (tap, host) = (Tap::new(&network), Host::start(&format!("{UPLINK} {PORT}")));
    let mut wire = tap.sender(&[]).unwrap();
    let mut nic =
        Nic::without_buffers(&host, "b.sock", &[OFFLOADS, &[VIRTIO_NET_F_MQ]].concat(), 2);
    nic.pairs[0].post(256, 4096);
    await_fast_path(&host, &mut wire, &mut nic);
    nic.pairs[1].post(256, 4096);
    let mut probes = (100..).map(|port| pushed(Flow { ipv6: false, port }, 0));
    wait_until("the second queue is in use", || {
        wire.send_one(Header::default(), &probes.next().unwrap());
        receive_on_either(&mut nic).0 == 1
    });

    let mut is_used = [false; 2];
    for sent in (0..20).map(|port| large(Flow { ipv6: false, port })) {
        let queues = [(); 4].map(|()| {
            wire.send_one(sent.0, &sent.1);
            let (queue, received) = receive_on_either(&mut nic);
            assert!(received == sent);
            queue
        });
        assert_eq!(queues, [queues[0]; 4]);
        is_used[queues[0]] = true;
    }
    assert_eq!(is_used, [true; 2]);
    wait_until("the counters are in", || host.counter("b", "read_in_place") > 40);
}

#[test]
fn a_guest_never_sees_a_frame_for_another_address_as_tenants_come_and_go() {
    let network = Network::enter();
    let (tap, host) = (Tap::new(&network), Host::start(&format!("{UPLINK} {PORT}")));
    let mut wire = tap.sender(&[foreign(), large(FLOWS[0])]).unwrap();
    let (mut nic, buffers) = receiver(&host, "b.sock", OFFLOADS, 4096);
    let assert_unseen = |wire: &mut Sender, nic: &mut Nic| {
        for _ in 0..5 {
            wire.send(1);
            assert!(nic.receive_with_header() == large(FLOWS[0]));
        }
        assert!(!has_secret(nic, buffers));
    };
    await_fast_path(&host, &mut wire, &mut nic);
    assert_unseen(&mut wire, &mut nic);

    host.control("add", "net socket=c.sock,mac=02:00:00:00:00:03");
    let (mut newcomer, _) = receiver(&host, "c.sock", OFFLOADS, 4096);
    assert_unseen(&mut wire, &mut nic);
    (0..5).for_each(|_| assert!(newcomer.receive_with_header() == foreign()));

    // Its frames are still queued in the TAP, behind a rate limit, when it has long gone.
    host.control("set", "tap0 tx-pps=100");
    wire.send(10);
    host.control("remove", "--force c");
    std::thread::sleep(std::time::Duration::from_millis(200));
    host.control("set", "tap0 --unset tx-pps");
    (0..10).for_each(|_| assert!(nic.receive_with_header() == large(FLOWS[0])));
    await_fast_path(&host, &mut wire, &mut nic);
    assert_unseen(&mut wire, &mut nic);
    assert!(!host.process.log().contains("got past"));
}

#[test]
fn a_guest_in_a_vlan_never_sees_anothers_broadcast() {
    let network = Network::enter();
    let (tap, host) = (Tap::new(&network), Host::start(&format!("{UPLINK} {PORT},vlan=5")));
    let in_vlan = |vlan, (header, frame): (Header, Vec<u8>)| {
        let frame = tagged(vlan, &[&mac(EVERYONE), &frame[6..]].concat());
        (Header { checksum_start: 38, header_len: 58, ..header }, frame)
    };
    let mut wire = tap.sender(&[in_vlan(6, foreign()), in_vlan(5, large(FLOWS[0]))]).unwrap();
    let (mut nic, buffers) = receiver(&host, "b.sock", OFFLOADS, 4096);
    // Several times as long as the fast path takes to begin.
    for _ in 0..30 {
        wire.send(1);
        nic.receive_with_header();
        assert!(!has_secret(&nic, buffers));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[test]
fn a_capture_of_the_uplink_shows_the_frames_for_wrong_addresses() {
    let network = Network::enter();
    let (tap, host) = (Tap::new(&network), Host::start(&format!("{UPLINK} {PORT}")));
    let mut wire = tap.sender(&[foreign()]).unwrap();
    let (mut nic, _) = receiver(&host, "b.sock", OFFLOADS, 4096);
    await_fast_path(&host, &mut wire, &mut nic);
    let (line, file) =
        ("capture --control control.sock tap0 --count 1 --write file", host.path("file"));
    let mut capture = Process::spawn(command(BINARY, line), host.directory.path(), "capture");
    capture.wait_until_ready(|_| file.metadata().is_ok_and(|file| file.len() > 0));
    wire.send(1);
    wait_until("the capture ends", || capture.has_exited());
    assert!(std::fs::read(file).unwrap().ends_with(&foreign().1));
    await_fast_path(&host, &mut wire, &mut nic);
}

#[test]
fn the_filter_ends_with_the_daemon_or_with_the_start_of_the_next() {
    let network = Network::enter();
    let tap = Tap::new(&network);
    let mut first = Host::start(&format!("{UPLINK} {PORT}"));
    first.process.terminate();
    let mut other_program = tap.open().unwrap();
    let mut wire = tap.sender(&[foreign()]).unwrap();
    wait_until("a foreign frame passes", || {
        wire.send(1);
        std::io::Read::read(&mut other_program, &mut [0; 100]).is_ok()
    });
    drop(other_program);

    let directory = scratch();
    drop(gangway_rig::Daemon::start(
        BINARY.as_ref(),
        directory.path(),
        &format!("{UPLINK} {PORT}"),
    ));
    let next = Host::start(UPLINK);
    wait_until("a foreign frame passes", || {
        wire.send(1);
        next.counter("tap0", "tx_frames") > 0
    });
}

#[test]
fn a_guest_whose_memory_shrinks_under_a_read_loses_only_its_own_queue() {
    let network = Network::enter();
    let (tap, host) = (Tap::new(&network), Host::start(&format!("{UPLINK} {PORT}")));
    let mut wire = tap.sender(&[large(FLOWS[0])]).unwrap();
    let (mut nic, buffers) = receiver(&host, "b.sock", OFFLOADS, 4096);
    await_fast_path(&host, &mut wire, &mut nic);
    host.process.signal(Signal::STOP);
    let rings_len = buffers.address - nic.memory.describe().guest_phys_addr;
    nic.memory.file().set_len(rings_len).unwrap();
    wire.send(3);
    host.process.signal(Signal::CONT);
    host.wait_for_log("queue 0 stopped");

    drop(nic);
    let (mut nic, _) = receiver(&host, "b.sock", OFFLOADS, 4096);
    await_fast_path(&host, &mut wire, &mut nic);
    let frames = [prelude(), vec![pushed(FLOWS[0], 0)]].concat();
    frames.iter().for_each(|frame| wire.send_one(Header::default(), frame));
    assert!(receive_segments(&mut nic, 65) == frames);
    assert_eq!(host.device("tap0")["connected"], true);
}
