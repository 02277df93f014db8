//! What the coalescer costs, with our own poll-mode driver as the client.

use std::thread::sleep;
use std::time::{Duration, Instant};

use gangway_rig::Daemon;
use gangway_rig::frames::{Flow, mac};
use gangway_rig::nic::{Nic, OFFLOADS};

use crate::Bench;
use crate::bench::{percentiles, scratch};
use crate::relay::Relay;
use crate::report::Table;
use crate::rounds::Contender;

const RING_SIZE: u16 = 32768;
/// Offered at one stroke, so that the client's own speed plays no part.
const SEGMENTS: usize = 30_000;

fn with_link<R>(
    bench: &Bench,
    options: &str,
    ring_size: u16,
    measure: impl FnOnce(&Daemon, [Nic; 2]) -> R,
) -> R {
    let directory = scratch();
    let ports =
        [1, 2].map(|port| format!("--net socket={port},mac=02:00:00:00:00:0{port}{options}"));
    let daemon = bench.start_daemon(directory.path(), &ports.join(" "));
    let nics = ["1", "2"].map(|socket| {
        let mut nic = Nic::with_rings(&daemon, socket, OFFLOADS, 1, ring_size);
        nic.post(ring_size, 2048);
        nic
    });
    measure(&daemon, nics)
}

/// Repeats `step`, and returns the median of its results, in µs.
fn median(relay: Relay<'_>, mut step: impl FnMut() -> Duration) -> f64 {
    let turns = relay.take_turns(|period| {
        let start = Instant::now();
        std::iter::from_fn(|| (start.elapsed() < period).then(&mut step)).collect::<Vec<_>>()
    });
    percentiles(turns.concat())[0]
}

/// The flows take turns, a segment each. Ten are merged fully, and ten thousand not at all.
pub fn many_flows(bench: &Bench, payload_len: usize) -> Vec<Table> {
    let cost = |flows: usize, relay: Relay<'_>| {
        with_link(bench, "", RING_SIZE, |daemon, [mut sender, mut receiver]| {
            let stage = |number: usize| {
                let (flow, turn) =
                    (Flow { ipv6: false, port: (number % flows) as u16 }, number / flows);
                sender.stage(&flow.segment(
                    turn,
                    turn * payload_len..(turn + 1) * payload_len,
                    |_| (),
                ))
            };
            let buffers: Vec<_> = (0..SEGMENTS).map(stage).collect();
            let time = median(relay, || {
                suppress_interrupts([&mut sender, &mut receiver]);
                let before = daemon.cpu_time();
                sender.offer(buffers.iter().copied());
                // Asleep, the client leaves the rings' cache lines alone.
                for _ in 0..SEGMENTS {
                    while sender.tx.ring.pop().expect("the device is honest").is_none() {
                        sleep(Duration::from_millis(20));
                    }
                }
                sleep(Duration::from_millis(1));
                let used = daemon.cpu_time() - before;
                receiver.discard();
                used
            });
            assert_eq!(daemon.drops("2"), 0);
            [time * 1e3 / SEGMENTS as f64, daemon.private_kib() as f64 / 1024.0]
        })
    };
    bench.compare(
        &["ns a segment", "MiB of the daemon's own memory"],
        &[
            Contender::relayed("10,000 flows", |relay| cost(10_000, relay)),
            Contender::relayed("10 flows", |relay| cost(10, relay)),
        ],
    )
}

fn suppress_interrupts(nics: [&mut Nic; 2]) {
    for pair in nics.into_iter().flat_map(|nic| &mut nic.pairs) {
        for queue in [&mut pair.rx, &mut pair.tx] {
            queue.ring.suppress_interrupts();
        }
    }
}

/// One thread plays both ends, each of which sends a pushed segment of 100 bytes when it has got one.
pub fn round_trips(bench: &Bench) -> Vec<Table> {
    let latency = |options, relay: Relay<'_>| {
        with_link(bench, options, 256, |_, [mut client, mut server]| {
            let request = Flow { ipv6: false, port: 1 }.segment(0, 0..100, |tcp| tcp.psh = true);
            let response = [&mac(1), &mac(2), &request[12..]].concat();
            let (request, response) = (client.stage(&request), server.stage(&response));
            let pass = |from: &mut Nic, to: &mut Nic, buffer| {
                from.offer([buffer]);
                while to.discard() == 0 {}
                while from.tx.ring.pop().expect("the device is honest").is_some() {}
            };
            let time = median(relay, || {
                suppress_interrupts([&mut client, &mut server]);
                let start = Instant::now();
                pass(&mut client, &mut server, request);
                pass(&mut server, &mut client, response);
                start.elapsed()
            });
            [time]
        })
    };
    bench.compare(
        &["µs a round trip"],
        &[
            Contender::relayed("coalesce=on", |relay| latency("", relay)),
            Contender::relayed("coalesce=off", |relay| latency(",coalesce=off", relay)),
        ],
    )
}
