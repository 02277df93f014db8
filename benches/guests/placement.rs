//! What it costs a guest when its shared memory lies on another NUMA node than its vCPU.

use std::fs;

use gangway_rig::GuestConfig;

use super::ablation::ZERO_COPY;
use super::encrypted::CRYPT;
use super::site::{Site, Uplink};
use crate::Bench;
use crate::report::Table;
use crate::rounds::Contender;

/// On a host with one node there is one row, and no ratio.
pub fn placement(bench: &Bench) -> Vec<Table> {
    let near = nodes_in(&format!("/sys/devices/system/cpu/cpu{}", bench.client_cpu))[0];
    let far = nodes_in("/sys/devices/system/node").into_iter().find(|&node| node != near);
    let nodes = [Some(near), far].into_iter().flatten();
    let policies: Vec<_> = nodes.map(|node| format!(",policy=bind,host-nodes={node}")).collect();
    let guests: Vec<_> = policies
        .iter()
        .map(|memory_properties| GuestConfig { memory_properties, ..ZERO_COPY })
        .collect();

    let site = &Site::new(bench, Uplink::Tap, CRYPT, &guests);
    let names = ["the vCPU's node", "another node"].into_iter().take(guests.len());
    let contenders = names.enumerate().map(|(guest, name)| {
        site.vms[guest].borrow_mut().guest.stop_counting_bounces();
        Contender::new(name, move || [site.run(guest, "").0.rate()])
    });
    bench.compare(&["requests a second"], &contenders.collect::<Vec<_>>())
}

/// The numbers of the entries `nodeN` in a directory of sysfs.
fn nodes_in(directory: &str) -> Vec<usize> {
    let entries = fs::read_dir(directory).expect("the host's kernel knows NUMA").flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
        .collect()
}
