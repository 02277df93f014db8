//! A stock guest that bounces every buffer: on the daemon with its defaults, and on QEMU's own devices.

use std::path::Path;

use gangway_rig::{GuestConfig, Image};

use super::built_in::{BuiltIn, Setting};
use super::plain::{CONNECTIONS, DEEP_READS, DOWNLOAD, LONG_ROUND_TRIPS, ROUND_TRIPS, UPLOAD};
use super::site::{Counts, Device, Site, Uplink, Workload};
use crate::Bench;
use crate::image::{Store, TestImage};
use crate::report::Table;
use crate::rounds::Contender;

const NET_AT_ONCE: Setting = Setting {
    name: "QEMU, tx=bh",
    backend: "vhost=off",
    device: "rx_queue_size=1024,tx=bh",
    poll_nanos: 0,
};
/// It saves the guest kicks, at the cost of a delay.
const NET_ON_TIMER: Setting = Setting {
    name: "QEMU, tx=timer, 1 ms",
    device: "rx_queue_size=1024,tx=timer,x-txtimer=1000000",
    ..NET_AT_ONCE
};
const NET_WITHOUT_IOEVENTFD: Setting = Setting {
    name: "QEMU, ioeventfd=off",
    device: "rx_queue_size=1024,tx=bh,ioeventfd=off",
    ..NET_AT_ONCE
};
const NET_FOR_BULK: [Setting; 2] = [NET_AT_ONCE, NET_ON_TIMER];
const NET_FOR_REQUESTS: [Setting; 2] = [NET_AT_ONCE, NET_WITHOUT_IOEVENTFD];
const VHOST_NET: Setting =
    Setting { name: "vhost-net", backend: "vhost=on,vhostforce=on", ..NET_AT_ONCE };

const DISK_NATIVE: Setting = Setting {
    name: "QEMU, aio=native, polling",
    backend: "aio=native,cache.direct=on",
    device: "iothread=io",
    poll_nanos: 1_000_000,
};
const DISK_THREADS: Setting =
    Setting { name: "QEMU, aio=threads, polling", backend: "aio=threads", ..DISK_NATIVE };
/// io_uring hands tmpfs reads to helper threads, from which polling would take the core.
const DISK_IO_URING: Setting =
    Setting { name: "QEMU, aio=io_uring", backend: "aio=io_uring", poll_nanos: 0, ..DISK_NATIVE };

const VHOST_NET_DEVICE: &str = "/dev/vhost-net";
/// Past the numbers of a site's guests.
const FIRST_PEER: u8 = 10;

/// A contender's name, with its changes to the daemon's device.
type Changes = (&'static str, &'static str);
const DEFAULTS: Changes = ("gangway", "");
const MERGING_ON_AND_OFF: [Changes; 2] =
    [("gangway", "--unset coalesce"), ("gangway, coalesce=off", "coalesce=off")];

/// A unit, and its figure from the daemon's counts.
type Count = (&'static str, fn(&Counts) -> f64);
const DELAY: Count =
    ("µs of added delay a held frame", |it| it.held_nanos / it.held_frames.max(1.0) / 1e3);
const MERGING: [Count; 3] = [
    ("segments a frame", Counts::segments_a_frame),
    DELAY,
    ("% of segments merged in place", |it| 100.0 * it.merged_in_place / it.frames_from_uplink),
];

struct Race<'a> {
    workload: Workload,
    uplink: Uplink,
    image: Image,
    /// The guest has a vCPU for each.
    pairs: usize,
    /// The congestion control with which the host sends to the daemon's guest.
    sender: &'a str,
    ours: &'a [Changes],
    peers: &'a [Setting],
    counts: &'a [Count],
}

impl Race<'_> {
    fn of(workload: Workload) -> Self {
        Self {
            workload,
            uplink: Uplink::Tap,
            image: Image::Stock,
            pairs: 1,
            sender: "cubic",
            ours: &[DEFAULTS],
            peers: &[],
            counts: &[],
        }
    }

    /// Returns a table of rates, and then one for each count.
    fn run(&self, bench: &Bench) -> Vec<Table> {
        let machine = &format!("-smp {}", self.pairs);
        let guest = GuestConfig { machine, image: self.image, ..GuestConfig::BARE };
        let site = &Site::new(bench, self.uplink, self.workload, &[guest]);
        site.set_congestion_control(self.sender);
        site.send_wire_sized_segments();
        site.warm_up();

        let mut contenders = Vec::new();
        for &(name, changes) in self.ours {
            contenders.push(Contender::new(name, move || {
                let (work, counts) = site.run(0, changes);
                let mut figures = vec![work.rate()];
                figures.extend(self.counts.iter().map(|(_, figure)| figure(&counts)));
                figures
            }));
        }
        for (number, setting) in (FIRST_PEER..).zip(self.available_peers()) {
            let peer = BuiltIn::new(
                bench,
                self.workload,
                GuestConfig { number, ..guest },
                self.pairs,
                setting,
            );
            contenders.push(Contender::new(setting.name, move || {
                let mut figures = vec![peer.run().rate()];
                // A peer has no counts, and its rows leave their tables below.
                figures.resize(1 + self.counts.len(), 0.0);
                figures
            }));
        }

        let rate = format!("{} a second", self.workload.operations);
        let mut units = vec![rate.as_str()];
        units.extend(self.counts.iter().map(|(unit, _)| unit));
        let mut tables = bench.compare(&units, &contenders);
        for table in &mut tables[1..] {
            table.rows.truncate(self.ours.len());
            table.ratios.clear();
        }
        tables
    }

    fn available_peers(&self) -> Vec<Setting> {
        let mut peers = self.peers.to_vec();
        if self.workload.device == Device::Net && !peers.is_empty() {
            if Path::new(VHOST_NET_DEVICE).exists() {
                peers.push(VHOST_NET);
            } else {
                println!("  vhost-net is left out, since this host has no {VHOST_NET_DEVICE}");
            }
        }
        peers
    }
}

pub fn download(bench: &Bench) -> Vec<Table> {
    Race { peers: &NET_FOR_BULK, counts: &MERGING, ..Race::of(DOWNLOAD) }.run(bench)
}

pub fn upload(bench: &Bench) -> Vec<Table> {
    Race { peers: &NET_FOR_BULK, ..Race::of(UPLOAD) }.run(bench)
}

pub fn connections(bench: &Bench, pairs: usize) -> Vec<Table> {
    let (uplink, image) = (Uplink::Wire, Image::StockWithProbe);
    let peers = &[NET_AT_ONCE, NET_ON_TIMER, NET_WITHOUT_IOEVENTFD];
    Race { uplink, image, pairs, peers, ..Race::of(CONNECTIONS) }.run(bench)
}

pub fn disk(bench: &Bench) -> Vec<Table> {
    // Native AIO takes O_DIRECT, which tmpfs has from Linux 6.6 on.
    let takes_direct_io = TestImage::new(Store::Tmpfs).takes_direct_io();
    let polling = if takes_direct_io { DISK_NATIVE } else { DISK_THREADS };
    Race { peers: &[polling, DISK_IO_URING], ..Race::of(DEEP_READS) }.run(bench)
}

/// BBR spaces its segments evenly, so they merge only if they are held.
pub fn paced_download(bench: &Bench) -> Vec<Table> {
    let race =
        Race { sender: "bbr", ours: &MERGING_ON_AND_OFF, counts: &MERGING, ..Race::of(DOWNLOAD) };
    let mut tables = race.run(bench);
    // The chart is to show the segments a frame.
    tables.swap(0, 1);
    tables
}

pub fn short_round_trips(bench: &Bench) -> Vec<Table> {
    round_trips(bench, ROUND_TRIPS)
}

pub fn long_round_trips(bench: &Bench) -> Vec<Table> {
    round_trips(bench, LONG_ROUND_TRIPS)
}

fn round_trips(bench: &Bench, workload: Workload) -> Vec<Table> {
    Race {
        ours: &MERGING_ON_AND_OFF,
        peers: &NET_FOR_REQUESTS,
        counts: &[DELAY],
        ..Race::of(workload)
    }
    .run(bench)
}
