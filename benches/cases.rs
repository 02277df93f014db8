//! The list of cases. What comes before the colon in a name is the case's group.

use crate::disks::{self, Load, READS};
use crate::dpdk::{PACKED, PACKED_IN_ORDER, SPLIT, SPLIT_IN_ORDER};
use crate::guests::{self, Uplink, stock};
use crate::image::Store;
use crate::report::Table;
use crate::{Bench, Options, fleet, idle, linux, parts, ports, scale, shares};

const STORES: [(&str, Store); 4] = [
    ("null", Store::Null),
    ("tmpfs", Store::Tmpfs),
    ("cached", Store::Cached),
    ("direct", Store::Direct),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Set {
    Default,
    Further,
    Guests,
}

impl Set {
    fn default_if(condition: bool) -> Self {
        if condition { Self::Default } else { Self::Further }
    }

    fn case(
        self,
        name: impl Into<String>,
        measure: impl Fn(&Bench) -> Vec<Table> + 'static,
    ) -> Case {
        Case { name: name.into(), set: self, measure: Box::new(measure) }
    }
}

type Measure = dyn Fn(&Bench) -> Vec<Table>;

pub struct Case {
    pub name: String,
    pub measure: Box<Measure>,
    set: Set,
}

impl Case {
    pub fn is_chosen(&self, Options { filter, all, guests, .. }: &Options) -> bool {
        self.name.contains(filter)
            && match self.set {
                Set::Default => *all || !guests,
                Set::Further => *all || !guests && !filter.is_empty(),
                Set::Guests => *guests,
            }
    }
}

pub fn all(options: &Options) -> Vec<Case> {
    let mut cases = vec![
        Set::Default.case("parts: ring walk", parts::ring_walk),
        Set::Default.case("parts: checksum, 1500 B", |bench| parts::checksum(bench, 1500)),
        Set::Further.case("parts: checksum, 64 KiB", |bench| parts::checksum(bench, 64 << 10)),
        Set::Default.case("parts: reassembly", parts::reassembly),
    ];
    add_disks(&mut cases, options);
    add_ports(&mut cases);
    add_linux(&mut cases);
    cases.extend([
        Set::Default.case("scale: VMs with a disk and two ports each", |bench| {
            scale::crowds(bench, &[64, 8, 1, 0])
        }),
        Set::Further.case("scale: one such VM", |bench| scale::crowds(bench, &[1])),
        Set::Default.case("shares: a reader beside a hog", shares::beside_a_hog),
        Set::Default.case("shares: weights 1, 2 and 4", shares::weights),
        Set::Default.case("shares: ip=, TCP of 1448 B", linux::filtered_tcp),
        Set::Default.case("shares: ip=, UDP of 64 B", linux::filtered_udp),
        Set::Default.case("fleet: start, reload and stop", fleet::life_cycle),
        Set::Default.case("idle: three connected devices", idle::three_devices),
        Set::Further.case("sealed: the engine, on 8 GiB", disks::sealed::engine),
        Set::Further.case("restart: a disk under direct I/O", disks::restart),
    ]);
    add_guests(&mut cases);
    cases
}

fn add_disks(cases: &mut Vec<Case>, options: &Options) {
    let loads = [
        ("4 KiB reads, depth 32", READS),
        ("4 KiB reads, depth 1", Load { depth: 1, ..READS }),
        ("4 KiB writes, depth 32", Load { writes: true, ..READS }),
        ("128 KiB reads, depth 32", Load { len: 128 << 10, ..READS }),
        ("128 KiB writes, depth 32", Load { len: 128 << 10, writes: true, ..READS }),
    ];
    for (store_name, store) in STORES {
        // With no data moved, neither the size nor the direction makes a difference.
        for (load_name, load) in loads.into_iter().take(if store == Store::Null { 2 } else { 5 }) {
            let set = Set::default_if(load == READS || store == Store::Tmpfs && load.depth == 1);
            let name = format!("blk: {store_name}, {load_name}");
            cases.push(set.case(name, move |bench| disks::against_peers(bench, store, load)));
        }
    }
    for (name, load) in [loads[0], loads[2]] {
        let name = format!("blk: loop device, {name}");
        cases.push(
            Set::Default.case(name, move |bench| disks::against_peers(bench, Store::Loop, load)),
        );
    }
    cases.push(Set::Default.case("qcow2: cached, 4 KiB reads", disks::qcow2::reads));
    for (name, store) in [STORES[1], ("loop device", Store::Loop), STORES[3]] {
        let name = format!("qcow2: first writes, {name}");
        cases.push(Set::Default.case(name, move |bench| disks::qcow2::first_writes(bench, store)));
    }
    cases.extend(["snapshot", "move"].map(|verb| {
        Set::Default
            .case(format!("copies: {verb}"), move |bench| disks::copies::pauses(bench, verb))
    }));
    // SPDK has no cached I/O.
    for (name, store) in STORES.into_iter().filter(|(_, store)| *store != Store::Cached) {
        cases.extend(options.spdk.clone().map(|program| {
            Set::Default.case(format!("spdk: {name}, 4 KiB reads, depth 32"), move |bench| {
                disks::against_spdk(bench, &program, store)
            })
        }));
    }
    for (name, store) in STORES.into_iter().skip(1) {
        let name = format!("disks: 64 busy, {name}");
        cases.push(Set::Further.case(name, move |bench| disks::many(bench, store, 64, 0)));
    }
    let idle = |bench: &Bench| disks::many(bench, Store::Tmpfs, 1, 256);
    cases.push(Set::Further.case("disks: 256 idle, tmpfs", idle));
}

fn add_ports(cases: &mut Vec<Case>) {
    let rings = [
        ("split", SPLIT),
        ("split in order", SPLIT_IN_ORDER),
        ("packed", PACKED),
        ("packed in order", PACKED_IN_ORDER),
    ];
    for len in [64, 1500] {
        cases.extend(rings.map(|(name, ring)| {
            let set = Set::default_if(ring == SPLIT || ring == PACKED);
            set.case(format!("net: port to port, {len} B, {name}"), move |bench| {
                ports::port_to_port(bench, len, ring)
            })
        }));
        let name = format!("net: into a TAP, {len} B");
        cases.push(Set::default_if(len == 64).case(name, move |bench| ports::into_tap(bench, len)));
    }
    cases.extend([1448, 100].map(|len| {
        let name = format!("merging: many flows, {len} B");
        Set::Further.case(name, move |bench| ports::many_flows(bench, len))
    }));
    cases.push(Set::Further.case("merging: request and response", ports::round_trips));
    cases.extend([(64, 1), (64, 256), (1400, 256)].map(|(len, count)| {
        let name = format!("library: UDP echo, {len} B, {count} under way");
        Set::Further
            .case(name, move |bench| ports::udp_echo(bench, ports::Subject::Library, len, count))
    }));
    cases.extend([64, 1400].map(|len| {
        let name = format!("DPDK driver: UDP echo, {len} B");
        Set::Further
            .case(name, move |bench| ports::udp_echo(bench, ports::Subject::Driver, len, 256))
    }));
}

fn add_linux(cases: &mut Vec<Case>) {
    cases.push(Set::Default.case("linux: TCP, port to port, 1448 B", linux::port_to_port));
    for (size, segments) in [("1448 B", 1), ("64 KB", linux::MOST_SEGMENTS)] {
        let from = |join| move |bench: &Bench| linux::from_tap(bench, segments, join);
        let into = move |bench: &Bench| linux::into_tap(bench, segments);
        cases.extend([
            Set::Default.case(format!("linux: TCP from a TAP, {size}"), from(" --uplink ")),
            Set::Default.case(format!("wired: from the TAP, {size}"), from(",")),
            Set::Default.case(format!("wired: into the TAP, {size}"), into),
        ]);
    }
    cases.extend([64, 1500].map(|len| {
        let name = format!("linux: UDP, two queue pairs, {len} B");
        Set::Default.case(name, move |bench| linux::two_pairs(bench, len))
    }));
}

fn add_guests(cases: &mut Vec<Case>) {
    cases.extend([
        Set::Guests.case("stock: download", stock::download),
        Set::Guests.case("stock: upload", stock::upload),
        Set::Guests.case("stock: disk, 4 KiB reads, depth 32", stock::disk),
        Set::Guests.case("stock: short connections, 1 queue pair", |it| stock::connections(it, 1)),
        Set::Guests.case("stock: short connections, 2 queue pairs", |it| stock::connections(it, 2)),
        Set::Guests.case("stock: sealed disk, 8 GiB", guests::sealed::against_dm_integrity),
        Set::Guests.case("stock: BBR sender", stock::paced_download),
        Set::Guests.case("stock: round trips, 64 B", stock::short_round_trips),
        Set::Guests.case("stock: round trips, 16 KiB", stock::long_round_trips),
    ]);
    cases.extend([("TAP", Uplink::Tap), ("AF_XDP", Uplink::Xdp)].map(|(name, uplink)| {
        let name = format!("coalescing: {name}, cubic");
        Set::Guests.case(name, move |bench| guests::coalescing(bench, uplink))
    }));
    cases.extend(guests::INTERRUPTED.map(|load| {
        let name = format!("moderation: {}", load.name);
        Set::Guests.case(name, move |bench| guests::moderation(bench, load))
    }));
    cases.extend(guests::POLLED.map(|load| {
        let name = format!("polling: {}", load.name);
        Set::Guests.case(name, move |bench| guests::polling(bench, load))
    }));
    cases.extend(guests::ENCRYPTED.map(|load| {
        let name = format!("ablation: {}", load.name);
        Set::Guests.case(name, move |bench| guests::ablation(bench, load))
    }));
    cases.push(Set::Guests.case("ablation: the pool's NUMA node", guests::placement));
}
