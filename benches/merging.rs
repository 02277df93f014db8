//! What the coalescer costs, with our own poll-mode driver as the client.

use std::cell::RefCell;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gangway_rig::Daemon;
use gangway_rig::frames::{Flow, mac};
use gangway_rig::nic::{Nic, OFFLOADS};

use crate::rounds::{Contender, Spread, compare};
use crate::{Bench, MEASURE, WARM_UP};

const RING_SIZE: u16 = 32768;
/// Offered at one stroke, so that the client's own speed plays no part.
const SEGMENTS: usize = 30_000;

fn with_link<R>(
    bench: &Bench,
    options: &str,
    ring_size: u16,
    measure: impl FnOnce(&Daemon, [Nic; 2]) -> R,
) -> R {
    let directory = tempfile::tempdir().expect("no temporary directory");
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

/// Repeats `step` through the warm-up and the measurement, and returns its median in the latter.
fn median(mut step: impl FnMut() -> Duration) -> Duration {
    let [_, mut times] = [WARM_UP, MEASURE].map(|period| {
        let start = Instant::now();
        std::iter::from_fn(|| (start.elapsed() < period).then(&mut step)).collect::<Vec<_>>()
    });
    times.sort();
    times[times.len() / 2]
}

/// The flows take turns, a segment each. Ten are merged fully, and ten thousand not at all.
pub fn many_flows(bench: &Bench, payload_len: usize) -> String {
    let memory = RefCell::new([Vec::new(), Vec::new()]);
    let cost = |flows: usize| {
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
            let time = median(|| {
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
            memory.borrow_mut()[usize::from(flows == 10)]
                .push(daemon.private_kib() as f64 / 1024.0);
            time.as_secs_f64() * 1e9 / SEGMENTS as f64
        })
    };
    let names = ["10,000 flows", "10 flows"];
    let table = compare(
        "ns a segment",
        &[Contender::new(names[0], || cost(10_000)), Contender::new(names[1], || cost(10))],
    );
    let rows = names.iter().zip(memory.into_inner());
    rows.fold(table, |table, (name, sizes)| {
        table + &Spread::of(&sizes).row(&format!("the daemon's own memory, {name}"), "MiB")
    })
}

fn suppress_interrupts(nics: [&mut Nic; 2]) {
    for pair in nics.into_iter().flat_map(|nic| &mut nic.pairs) {
        for queue in [&mut pair.rx, &mut pair.tx] {
            queue.ring.suppress_interrupts();
        }
    }
}

/// One thread plays both ends, each of which sends a pushed segment of 100 bytes when it has got one.
pub fn round_trips(bench: &Bench) -> String {
    let latency = |options| {
        with_link(bench, options, 256, |_, [mut client, mut server]| {
            let request = Flow { ipv6: false, port: 1 }.segment(0, 0..100, |tcp| tcp.psh = true);
            let response = [&mac(1), &mac(2), &request[12..]].concat();
            let (request, response) = (client.stage(&request), server.stage(&response));
            let pass = |from: &mut Nic, to: &mut Nic, buffer| {
                from.offer([buffer]);
                while to.discard() == 0 {}
                while from.tx.ring.pop().expect("the device is honest").is_some() {}
            };
            let time = median(|| {
                suppress_interrupts([&mut client, &mut server]);
                let start = Instant::now();
                pass(&mut client, &mut server, request);
                pass(&mut server, &mut client, response);
                start.elapsed()
            });
            time.as_secs_f64() * 1e6
        })
    };
    compare(
        "µs a round trip",
        &[
            Contender::new("coalesce=on", || latency("")),
            Contender::new("coalesce=off", || latency(",coalesce=off")),
        ],
    )
}
