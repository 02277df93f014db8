//! Runs the daemon beside its peers: the same client, one core each, in alternating rounds.
//! An argument picks the cases whose names contain it.

mod blk;
mod guest;
mod huge_pages;
mod idle;
mod merging;
mod net;
mod rounds;

use std::path::Path;
use std::time::Duration;

use gangway_rig::{Daemon, Network, usable_cpus};
use net::{PACKED, PACKED_IN_ORDER, SPLIT, SPLIT_IN_ORDER};

const WARM_UP: Duration = Duration::from_millis(500);
const MEASURE: Duration = Duration::from_secs(2);

/// Where a benchmark runs.
struct Bench {
    network: Network,
    client_cpu: usize,
    backend_cpu: usize,
}

impl Bench {
    /// Every thread of the daemon shares the backend's core, as the peers' threads do.
    fn start_daemon(&self, directory: &Path, devices: &str) -> Daemon {
        Daemon::start_on(
            self.backend_cpu,
            Path::new(env!("CARGO_BIN_EXE_gangway")),
            directory,
            devices,
        )
    }
}

/// A name, and a function that measures and returns the lines of its result.
type Case = (&'static str, fn(&Bench) -> String);

const CASES: &[Case] = &[
    ("blk: 4 KiB random reads, depth 32, tmpfs", |bench| blk::random_reads(bench, "/dev/shm")),
    ("blk: 4 KiB random reads, depth 32, cached file", |bench| {
        blk::random_reads(bench, "/var/tmp")
    }),
    ("net: port to port, 64 B, split", |bench| net::port_to_port(bench, 64, SPLIT)),
    ("net: port to port, 64 B, split in order", |bench| {
        net::port_to_port(bench, 64, SPLIT_IN_ORDER)
    }),
    ("net: port to port, 64 B, packed", |bench| net::port_to_port(bench, 64, PACKED)),
    ("net: port to port, 64 B, packed in order", |bench| {
        net::port_to_port(bench, 64, PACKED_IN_ORDER)
    }),
    ("net: port to port, 1500 B, split", |bench| net::port_to_port(bench, 1500, SPLIT)),
    ("net: port to port, 1500 B, split in order", |bench| {
        net::port_to_port(bench, 1500, SPLIT_IN_ORDER)
    }),
    ("net: port to port, 1500 B, packed", |bench| net::port_to_port(bench, 1500, PACKED)),
    ("net: into a TAP, 64 B", |bench| net::into_tap(bench, 64)),
    ("net: into a TAP, 1500 B", |bench| net::into_tap(bench, 1500)),
    ("merging: many flows, 1448 B segments", |bench| merging::many_flows(bench, 1448)),
    ("merging: many flows, 100 B segments", |bench| merging::many_flows(bench, 100)),
    ("merging: request and response", merging::round_trips),
    ("idle: three connected devices", idle::three_devices),
    ("guest: TCP download through a TAP", |bench| guest::download(bench, guest::Uplink::Tap)),
    ("guest: TCP download through AF_XDP", |bench| guest::download(bench, guest::Uplink::Xdp)),
];

fn main() {
    let filter =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let [client_cpu, .., backend_cpu] = usable_cpus()[..] else {
        panic!("the benchmarks need two CPUs")
    };
    let bench = Bench { network: Network::enter(), client_cpu, backend_cpu };
    let mut client_only = rustix::thread::CpuSet::new();
    client_only.set(client_cpu);
    rustix::thread::sched_setaffinity(None, &client_only).expect("the CPU is usable");

    println!("Client on CPU {client_cpu}, backend on CPU {backend_cpu}");
    let chosen = CASES.iter().filter(|(name, _)| name.contains(&filter));
    let outcomes: Vec<_> = chosen
        .map(|(name, case)| {
            println!("\n{name}");
            (name, case(&bench))
        })
        .collect();
    assert!(!outcomes.is_empty(), "no case's name contains '{filter}'");

    println!("\nMedians of {} rounds, with the lowest and the highest", rounds::ROUNDS);
    for (name, outcome) in outcomes {
        print!("\n{name}\n{outcome}");
    }
}
