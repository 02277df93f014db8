//! The remedies one by one, as the papers take them. All guests run the same kernel, but for the last.

use gangway_rig::{GuestConfig, Image, Sharing};

use super::site::{Device, ONE_CPU, Site, Uplink, Workload};
use crate::Bench;
use crate::report::Table;
use crate::rounds::Contender;

const BOUNCING: GuestConfig<'_> = GuestConfig { image: Image::Servers, ..ONE_CPU };
pub const ZERO_COPY: GuestConfig<'_> =
    GuestConfig { parameters: "shpool=128M shpool.rx=1", ..BOUNCING };
const GUESTS: [GuestConfig<'_>; 4] = [
    BOUNCING,
    GuestConfig { sharing: Sharing::All, ..BOUNCING },
    ZERO_COPY,
    GuestConfig { image: Image::ServersWithTwoReads, ..ZERO_COPY },
];

struct Step {
    name: &'static str,
    /// In `GUESTS`.
    guest: usize,
    changes: &'static str,
    /// The step that it is measured against.
    base: usize,
}

const UNMERGED: &str = "interrupt-delay=0us coalesce=off";
const MERGED: &str = "interrupt-delay=0us coalesce=on";
const UNMODERATED: &str = "interrupt-delay=0us";
const NET_STEPS: &[Step] = &[
    Step { name: "bouncing", guest: 0, changes: UNMERGED, base: 0 },
    Step { name: "ordinary", guest: 1, changes: UNMERGED, base: 0 },
    Step { name: "zero-copy", guest: 2, changes: UNMERGED, base: 0 },
    Step { name: "reassembly", guest: 0, changes: MERGED, base: 0 },
    Step { name: "both", guest: 2, changes: MERGED, base: 0 },
    Step {
        name: "both, moderated",
        guest: 2,
        changes: "coalesce=on --unset interrupt-delay",
        base: 4,
    },
    Step { name: "both, no trusted read", guest: 3, changes: MERGED, base: 4 },
];
/// The stock XTS code reads once as it is.
const DISK_STEPS: &[Step] = &[
    Step { name: "bouncing", guest: 0, changes: UNMODERATED, base: 0 },
    Step { name: "ordinary", guest: 1, changes: UNMODERATED, base: 0 },
    Step { name: "zero-copy", guest: 2, changes: UNMODERATED, base: 0 },
    Step { name: "zero-copy, moderated", guest: 2, changes: "--unset interrupt-delay", base: 2 },
];

pub fn ablation(bench: &Bench, workload: Workload) -> Vec<Table> {
    let (steps, guests) = match workload.device {
        Device::Net => (NET_STEPS, &GUESTS[..]),
        Device::Disk => (DISK_STEPS, &GUESTS[..3]),
    };
    let site = &Site::new(bench, Uplink::Tap, workload, guests);
    site.send_wire_sized_segments();
    // In a run of its own, since the counting would slow down just the guests that bounce.
    let copies =
        steps.iter().map(|step| (step.name, vec![copied_megabytes_a_gigabyte(site, step)]));
    let copies = Table::new("MB bounced or copied a GB", copies);
    site.vms.iter().for_each(|vm| vm.borrow_mut().guest.stop_counting_bounces());

    let rate = format!("{} a second", workload.operations);
    let units = [
        &rate,
        "seconds of the daemon's CPU a GB",
        "seconds a GB in which it had work",
        "kicks a GB",
        "interrupts a GB",
        "frames a GB",
    ];
    let contenders = steps.iter().map(|step| {
        Contender::new(step.name, move || {
            let (work, it) = site.run(step.guest, step.changes);
            let counts = [it.cpu_seconds, it.busy_seconds, it.kicks, it.interrupts, it.frames];
            [&[work.rate()], &counts.map(|count| count * 1e9 / work.bytes)[..]].concat()
        })
    });
    let units = &units[..units.len() - usize::from(workload.device == Device::Disk)];
    let mut tables = bench.compare(units, &contenders.collect::<Vec<_>>());
    let pairs = (0..).zip(steps).skip(1).map(|(row, step)| (row, step.base));
    tables.iter_mut().for_each(|table| table.divide(pairs.clone()));
    tables.push(copies);
    tables
}

fn copied_megabytes_a_gigabyte(site: &Site<'_>, step: &Step) -> f64 {
    let total = || {
        let guest = &mut site.vms[step.guest].borrow_mut().guest;
        let out_of_pool = guest.run("cat /sys/kernel/mm/shpool/copied_bytes");
        (guest.bounced_bytes() + out_of_pool.parse::<u64>().expect("it is a count")) as f64
    };
    let before = total();
    let (work, _) = site.run(step.guest, step.changes);
    1e3 * (total() - before) / work.bytes
}
