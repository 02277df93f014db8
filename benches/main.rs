//! Runs the daemon beside its peers: the same client, one core each, in alternating rounds.
//! An argument picks the cases whose names contain it.

mod blk;
mod blk_load;
mod exits;
mod guest;
mod huge_pages;
mod idle;
mod library;
mod merging;
mod net;
mod restart;
mod rounds;

use std::path::Path;
use std::time::Duration;

use blk_load::{Load, READS, Store};
use gangway_rig::{Daemon, Network, usable_cpus};
use guest::Uplink::{Tap, Xdp};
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
type Case = (String, Box<dyn Fn(&Bench) -> String>);

fn case(name: impl Into<String>, measure: impl Fn(&Bench) -> String + 'static) -> Case {
    (name.into(), Box::new(measure))
}

fn blk_cases() -> Vec<Case> {
    let stores = [
        ("null", Store::Null),
        ("tmpfs", Store::Tmpfs),
        ("cached", Store::Cached),
        ("direct", Store::Direct),
    ];
    let loads = [
        ("4 KiB reads, depth 32", READS),
        ("4 KiB reads, depth 1", Load { depth: 1, ..READS }),
        ("4 KiB writes, depth 32", Load { writes: true, ..READS }),
        ("128 KiB reads, depth 32", Load { len: 128 << 10, ..READS }),
        ("128 KiB writes, depth 32", Load { len: 128 << 10, writes: true, ..READS }),
    ];
    let mut cases = Vec::new();
    for (store_name, store) in stores {
        // With no data moved, neither the size nor the direction makes a difference.
        for (load_name, load) in loads.into_iter().take(if store == Store::Null { 2 } else { 5 }) {
            let name = format!("blk: {store_name}, {load_name}");
            cases.push(case(name, move |bench| blk::against_peers(bench, store, load)));
        }
    }
    for (name, store) in stores.into_iter().skip(1) {
        cases.push(case(format!("disks: 64 busy, {name}"), move |bench| {
            blk::many_disks(bench, store, 64, 0)
        }));
    }
    cases
        .push(case("disks: 256 idle, tmpfs", |bench| blk::many_disks(bench, Store::Tmpfs, 1, 256)));
    cases
}

fn net_cases() -> Vec<Case> {
    let rings = [
        ("split", SPLIT),
        ("split in order", SPLIT_IN_ORDER),
        ("packed", PACKED),
        ("packed in order", PACKED_IN_ORDER),
    ];
    let mut cases = Vec::new();
    for len in [64, 1500] {
        cases.extend(rings.map(|(name, ring)| {
            case(format!("net: port to port, {len} B, {name}"), move |bench| {
                net::port_to_port(bench, len, ring)
            })
        }));
        cases.push(case(format!("net: into a TAP, {len} B"), move |bench| {
            net::into_tap(bench, len)
        }));
    }
    cases.extend([1448, 100].map(|len| {
        case(format!("merging: many flows, {len} B"), move |bench| merging::many_flows(bench, len))
    }));
    cases.push(case("merging: request and response", merging::round_trips));
    let downloads = [
        ("TAP", Tap, "cubic", "50us"),
        ("AF_XDP", Xdp, "cubic", "50us"),
        ("TAP", Tap, "bbr", "50us"),
        ("TAP", Tap, "bbr", "1ms"),
    ];
    cases.extend(downloads.map(|(name, uplink, sender, hold)| {
        case(format!("guest: download, {name}, {sender}, hold {hold}"), move |bench| {
            guest::download(bench, uplink, sender, hold)
        })
    }));
    cases
}

fn exit_cases() -> Vec<Case> {
    let loads = [
        ("reads, depth 32", exits::Load::Reads(32)),
        ("reads, depth 4", exits::Load::Reads(4)),
        ("reads, depth 1", exits::Load::Reads(1)),
        ("download", exits::Load::Download),
        ("upload", exits::Load::Upload),
        ("round trips", exits::Load::RoundTrips),
    ];
    let mut cases = Vec::from(loads.map(|(name, load)| {
        case(format!("guest: moderation, {name}"), move |bench| exits::moderation(bench, load))
    }));
    cases.extend([loads[0], loads[2], loads[5]].map(|(name, load)| {
        case(format!("guest: polling, {name}"), move |bench| exits::polling(bench, load))
    }));
    cases.extend([(64, 1), (64, 256), (1400, 256)].map(|(len, count)| {
        case(format!("library: UDP echo, {len} B, {count} under way"), move |bench| {
            library::udp_echo(bench, len, count)
        })
    }));
    cases
}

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

    // Each client has several files.
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).expect("that is allowed");

    println!("Client on CPU {client_cpu}, backend on CPU {backend_cpu}");
    let mut cases = blk_cases();
    cases.extend(net_cases());
    cases.extend(exit_cases());
    cases.push(case("idle: three connected devices", idle::three_devices));
    cases.push(case("restart: a disk under direct I/O", restart::pause));
    let chosen = cases.iter().filter(|(name, _)| name.contains(&filter));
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
