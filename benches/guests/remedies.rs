//! What the daemon's remedies buy a stock guest that bounces every buffer.

use gangway_rig::GuestConfig;

use super::plain::DOWNLOAD;
use super::site::{Counts, ONE_CPU, Site, Uplink, Work, Workload};
use crate::Bench;
use crate::report::Table;
use crate::rounds::Contender;

/// Compares `settings`, each a name with its changes, by the rate and by one `count`.
fn compare(
    bench: &Bench,
    (site, workload): (&Site<'_>, Workload),
    settings: &[(&str, &str)],
    (unit, count): (&str, fn(Work, Counts) -> f64),
) -> Vec<Table> {
    site.warm_up();
    let contenders = settings.iter().map(|&(name, changes)| {
        Contender::new(name, move || {
            let (work, counts) = site.run(0, changes);
            [work.rate(), count(work, counts)]
        })
    });
    bench.compare(
        &[&format!("{} a second", workload.operations), unit],
        &contenders.collect::<Vec<_>>(),
    )
}

pub fn coalescing(bench: &Bench, uplink: Uplink) -> Vec<Table> {
    let site = Site::new(bench, uplink, DOWNLOAD, &[ONE_CPU]);
    site.send_wire_sized_segments();
    let settings = [("on", "--unset coalesce"), ("off", "coalesce=off")];
    let merging = |_, counts: Counts| counts.segments_a_frame();
    compare(bench, (&site, DOWNLOAD), &settings, ("segments a frame", merging))
}

/// The longer bound is to an emulated CPU about what the default is to a real one.
pub fn moderation(bench: &Bench, workload: Workload) -> Vec<Table> {
    let site = Site::new(bench, Uplink::Tap, workload, &[ONE_CPU]);
    let settings = [
        ("on", "--unset interrupt-delay"),
        ("off", "interrupt-delay=0us"),
        ("on, 20 ms", "interrupt-delay=20ms"),
    ];
    let unit = format!("interrupts in 100 {}", workload.operations);
    let share = |work: Work, counts: Counts| 100.0 * counts.interrupts / work.operations;
    let mut tables = compare(bench, (&site, workload), &settings, (&unit, share));
    tables.iter_mut().for_each(|table| table.divide([(0, 1), (2, 1)]));
    tables
}

pub fn polling(bench: &Bench, workload: Workload) -> Vec<Table> {
    // With one CPU, Linux would have no queue to spare for polling.
    let site = Site::new(bench, Uplink::Tap, workload, &[GuestConfig::BARE]);
    let unit = format!("kicks and interrupts in 100 {}", workload.operations);
    let share =
        |work: Work, counts: Counts| 100.0 * (counts.kicks + counts.interrupts) / work.operations;
    compare(bench, (&site, workload), &[("the defaults", "")], (&unit, share))
}
