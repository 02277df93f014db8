//! From one port to another, against DPDK's vhost backend.

use std::path::Path;
use std::thread::sleep;
use std::time::Instant;

use gangway_rig::{Pages, VirtioUser, testpmd};

use super::sink::{self, RING_SIZE, Sink};
use super::stream::{self, SEGMENT_LEN, gigabits_a_second};
use crate::Bench;
use crate::bench::scratch;
use crate::dpdk::{SETTLE, SPLIT, million_a_second, start_dpdk};
use crate::huge_pages::HugePages;
use crate::relay::Relay;
use crate::report::Table;
use crate::rounds::Contender;

/// The segments that wait in the sender's ring. The receiver's has room for four times as many.
const WINDOW: u16 = 256;
/// Those that may be its best. Longer bursts are slower, and so is a small cache of mbufs.
const DPDK_SETTINGS: [&str; 2] = ["--burst=16", "--burst=32 --mbcache=512 --total-num-mbufs=2048"];

struct Race<'a> {
    unit: &'a str,
    /// The daemon's flags for a.sock and b.sock.
    ports: &'a str,
    pairs: usize,
}

const TCP: Race = Race {
    unit: "Gbit/s",
    ports: "--net socket=a.sock --net socket=b.sock,mac=02:00:00:00:00:02",
    pairs: 1,
};
const UDP: Race = Race {
    unit: "Mpps",
    ports: "--net socket=a.sock,mac=02:00:00:00:01:00 --net socket=b.sock,mac=02:00:00:00:01:01",
    pairs: 2,
};

impl Race<'_> {
    /// Races ports that have an address filter against ports that have none.
    fn run_filtered(&self, bench: &Bench, load: impl Fn(&Path, Relay<'_>) -> f64) -> Vec<Table> {
        // testpmd's flows come from the last.
        const FILTER: &str = ".sock,ip=192.0.2.1,ip=2001:db8::1,ip=198.18.0.0/15";
        let (_pages, load) = (HugePages::reserve(), &load);
        let contenders = [("with ip=", FILTER), ("without", ".sock")].map(|(name, keys)| {
            Contender::relayed(name, move |relay| {
                let directory = scratch();
                let _daemon =
                    bench.start_daemon(directory.path(), &self.ports.replace(".sock", keys));
                [load(directory.path(), relay)]
            })
        });
        bench.compare(&[self.unit], &contenders)
    }

    fn run(&self, bench: &Bench, load: impl Fn(&Path, Relay<'_>) -> f64) -> Vec<Table> {
        let _pages = HugePages::reserve();
        let (load, pairs) = (&load, self.pairs);
        let mut contenders = vec![Contender::relayed("gangway", |relay| {
            let directory = scratch();
            let _daemon = bench.start_daemon(directory.path(), self.ports);
            [load(directory.path(), relay)]
        })];
        contenders.extend(DPDK_SETTINGS.iter().map(|setting| {
            Contender::relayed(format!("DPDK, {setting}"), move |relay| {
                let directory = scratch();
                // Without `tso`, it would not offer Linux's features.
                let [a, b] = ["net_vhost0,iface=a.sock", "net_vhost1,iface=b.sock"]
                    .map(|port| format!("{port},queues={pairs},tso=1"));
                let arguments = format!("--rxq={pairs} --txq={pairs} {setting}");
                let _peer = start_dpdk(bench, directory.path(), [&a, &b], &arguments);
                [load(directory.path(), relay)]
            })
        }));
        bench.compare(&[self.unit], &contenders)
    }
}

/// One flow of wire-sized segments.
pub fn port_to_port(bench: &Bench) -> Vec<Table> {
    TCP.run(bench, pump)
}

pub fn filtered_tcp(bench: &Bench) -> Vec<Table> {
    TCP.run_filtered(bench, pump)
}

/// Returns the payload that gets from a.sock to b.sock, in Gbit/s.
fn pump(directory: &Path, relay: Relay<'_>) -> f64 {
    let mut sink = Sink::connect(&directory.join("b.sock"));
    let mut source = sink::connect(&directory.join("a.sock"));
    // A frame for each descriptor, so that the sender writes nothing but the ring's index.
    let frames = stream::frames(RING_SIZE.into(), 1);
    let buffers: Vec<_> =
        frames.iter().map(|(header, frame)| source.stage_with(*header, frame)).collect();
    let mut buffers = buffers.into_iter().cycle();
    sleep(SETTLE);

    let mut sent = 0;
    let rate = relay.mean(|period| {
        let (start, before) = (Instant::now(), sink.payload);
        while start.elapsed() < period {
            sink.poll();
            while source.tx.ring.pop().expect("the device is honest").is_some() {}
            let room = usize::from(source.tx.ring.free_descriptors() - (RING_SIZE - WINDOW));
            source.offer(buffers.by_ref().take(room));
            sent += room * SEGMENT_LEN;
        }
        gigabits_a_second(sink.payload - before, start.elapsed())
    });
    sink.wait_for(sent);
    assert_eq!(sink.payload, sent, "other payload arrived than was sent");
    rate
}

/// UDP of many flows, which cannot be merged, with DPDK's virtio-user as the client.
pub fn two_pairs(bench: &Bench, frame_len: usize) -> Vec<Table> {
    UDP.run(bench, |directory, relay| circulate(bench, directory, frame_len, relay))
}

pub fn filtered_udp(bench: &Bench) -> Vec<Table> {
    UDP.run_filtered(bench, |directory, relay| circulate(bench, directory, 64, relay))
}

fn circulate(bench: &Bench, directory: &Path, frame_len: usize, relay: Relay<'_>) -> f64 {
    /// TCP and UDP checksums, and large TCP frames. A port that cannot negotiate them does not start.
    const OFFLOADS: &str = "--rx-offloads=0x1c --tx-offloads=0x2c";
    let testpmd = testpmd(&bench.network, directory, bench.client_cpu, Pages::Huge);
    let options = format!("queues=2,queue_size=256,mrg_rxbuf=1,{SPLIT}");
    let arguments = format!(
        "--rxq=2 --txq=2 --rxd=256 --txd=256 --txpkts={frame_len} --txonly-multi-flow {OFFLOADS}"
    );
    let mut client =
        VirtioUser::start(testpmd, directory, &["a.sock", "b.sock"], &options, &arguments);
    sleep(SETTLE);
    // That makes 256 frames, which fit any one ring, so none is dropped.
    client.circulate_bursts(2);
    let rate = million_a_second(relay, || client.received());

    let queues = client.stop();
    let total: u64 = queues.iter().sum();
    let busy = queues.iter().filter(|&&frames| frames > total / 8).count();
    assert_eq!(busy, 4, "the flows did not spread over the queues: {queues:?}");
    rate
}
