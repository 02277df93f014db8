//! A daemon with its guests, and what it counts while one of them works.
//!
//! The guests stay up through all rounds, since the daemon's settings can change under them.

use std::cell::RefCell;
use std::fs::File;
use std::path::Path;

use gangway_rig::{Daemon, Guest, GuestConfig, Sharing};
use serde_json::Value;
use tempfile::TempDir;

use crate::Bench;

/// As many as it has of the host's.
pub const ONE_CPU: GuestConfig<'_> = GuestConfig { machine: "-smp 1", ..GuestConfig::BARE };
const DISK_MIB: u64 = 128;
const FIRST_NUMBER: u8 = 2;

#[derive(Clone, Copy)]
pub enum Uplink {
    Tap,
    Xdp,
    /// There is none: the one guest's port is wired to a TAP.
    Wire,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Disk,
    Net,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// What it counts, in the plural.
    pub operations: &'static str,
    pub device: Device,
    pub prepare: fn(&mut Guest),
    pub run: fn(&mut Vm) -> Work,
}

#[derive(Clone, Copy)]
pub struct Work {
    pub operations: f64,
    /// Of payload.
    pub bytes: f64,
    pub seconds: f64,
}

impl Work {
    pub fn rate(self) -> f64 {
        self.operations / self.seconds
    }
}

pub struct Vm {
    pub guest: Guest,
    pub address: String,
    /// For a tool that takes a count and not a time.
    pub last_rate: Option<f64>,
    number: u8,
}

impl Vm {
    pub fn boot(bench: &Bench, directory: &Path, config: GuestConfig<'_>) -> Self {
        let flags = if config.sharing == Sharing::All { "" } else { &bench.options.confidential };
        let machine = &format!("{} {flags}", config.machine);
        let guest = Guest::boot(directory, GuestConfig { machine, ..config });
        let number = config.number;
        Self { guest, address: format!("192.0.2.{number}"), last_rate: None, number }
    }
}

/// A directory on tmpfs, for disks.
pub fn tmpfs() -> TempDir {
    tempfile::tempdir_in("/dev/shm").expect("no temporary directory")
}

pub fn make_disk(path: &Path) {
    let image = File::create(path);
    image.and_then(|image| image.set_len(DISK_MIB << 20)).expect("no room for an image");
}

pub struct Counts {
    /// To and from the guest.
    pub frames: f64,
    pub received_frames: f64,
    pub frames_from_uplink: f64,
    /// Segments that were merged straight into the guest's buffers.
    pub merged_in_place: f64,
    /// Frames whose first segment waited in the coalescer, and the sum of those waits.
    pub held_frames: f64,
    pub held_nanos: f64,
    pub kicks: f64,
    pub interrupts: f64,
    pub cpu_seconds: f64,
    /// The part of the CPU time in which the poller had work.
    pub busy_seconds: f64,
}

impl Counts {
    pub fn segments_a_frame(&self) -> f64 {
        self.frames_from_uplink / self.received_frames
    }
}

pub struct Site<'a> {
    pub vms: Vec<RefCell<Vm>>,
    bench: &'a Bench,
    workload: Workload,
    link: &'static str,
    daemon: Daemon,
    _directory: TempDir,
}

impl<'a> Site<'a> {
    /// Each guest has a port, and a disk on tmpfs. The host sends with CUBIC.
    pub fn new(
        bench: &'a Bench,
        uplink: Uplink,
        workload: Workload,
        guests: &[GuestConfig<'_>],
    ) -> Self {
        let directory = tmpfs();
        let (mut devices, wire, link) = match uplink {
            Uplink::Tap => ("--uplink tap=tap0,name=uplink".to_owned(), "", "tap0"),
            Uplink::Xdp => {
                bench.network.lay_cable(1);
                ("--uplink xdp=nic0,name=uplink".to_owned(), "", "far0")
            }
            Uplink::Wire => {
                bench.network.ip("tuntap add tap0 mode tap");
                bench.network.ip("link set tap0 up");
                (String::new(), ",tap=tap0", "tap0")
            }
        };
        for number in (FIRST_NUMBER..).take(guests.len()) {
            make_disk(&directory.path().join(format!("{number}.img")));
            devices += &format!(
                " --blk socket=disk{number}.sock,path={number}.img \
                  --net socket=net{number}.sock,mac=52:54:00:00:00:{number:02x}{wire}"
            );
        }
        let daemon = bench.start_daemon(directory.path(), &devices);
        bench.network.configure(link);

        let boot = |(number, config): (u8, &GuestConfig<'_>)| {
            let (disk, net) = (format!("disk{number}.sock"), format!("net{number}.sock"));
            let config = GuestConfig { number, disks: &[&disk], net: Some(&net), ..*config };
            let mut vm = Vm::boot(bench, directory.path(), config);
            (workload.prepare)(&mut vm.guest);
            vm.into()
        };
        let vms = (FIRST_NUMBER..).zip(guests).map(boot).collect();
        let site = Self { vms, bench, workload, link, daemon, _directory: directory };
        site.set_congestion_control("cubic");
        site
    }

    /// On the route, since a connection that begins with BBR keeps its pacing.
    pub fn set_congestion_control(&self, name: &str) {
        self.bench
            .network
            .ip(&format!("route replace 192.0.2.0/25 dev {} congctl {name}", self.link));
    }

    pub fn send_wire_sized_segments(&self) {
        self.bench.network.forbid_large_frames(self.link);
    }

    /// Readies the first guest for timing.
    pub fn warm_up(&self) {
        self.vms[0].borrow_mut().guest.stop_counting_bounces();
        // An emulator is slow at code that it meets for the first time.
        self.run(0, "");
    }

    /// Runs the workload in one guest, after `gangway set` has made `changes` to its device.
    pub fn run(&self, guest: usize, changes: &str) -> (Work, Counts) {
        let vm = &mut *self.vms[guest].borrow_mut();
        let kind = if self.workload.device == Device::Disk { "disk" } else { "net" };
        let device = format!("{kind}{}", vm.number);
        if !changes.is_empty() {
            self.daemon.control("set", &format!("{device} {changes}"));
        }
        let (before, cpu_before) = (self.daemon.report(), self.daemon.cpu_time());
        let work = self.bench.as_remote(|| (self.workload.run)(vm));
        let (cpu_after, after) = (self.daemon.cpu_time(), self.daemon.report());
        vm.last_rate = Some(work.rate());

        let growth = |read: &dyn Fn(&Value) -> Option<f64>| {
            read(&after).zip(read(&before)).map_or(0.0, |(after, before)| after - before)
        };
        let count = |name: &str, counter: &str| {
            growth(&|report| {
                report["devices"].as_array()?.iter().find(|it| it["name"] == name)?[counter]
                    .as_f64()
            })
        };
        let counts = Counts {
            frames: count(&device, "rx_frames") + count(&device, "tx_frames"),
            received_frames: count(&device, "rx_frames"),
            frames_from_uplink: count("uplink", "tx_frames"),
            merged_in_place: count(&device, "merged_in_place"),
            held_frames: count(&device, "held_frames"),
            held_nanos: count(&device, "held_nanos"),
            kicks: count(&device, "kicks"),
            interrupts: count(&device, "interrupts"),
            cpu_seconds: cpu_after.saturating_sub(cpu_before).as_secs_f64(),
            busy_seconds: growth(&|report| report["pollers"][0]["busy_nanos"].as_f64()) / 1e9,
        };
        (work, counts)
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.bench.network.ip(&format!("link delete {}", self.link));
    }
}
