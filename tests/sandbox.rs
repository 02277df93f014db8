//! The daemon keeps no more power than it needs.

use std::fs;

use gangway_rig::Network;

use crate::support::*;

const CHOWN_AND_DAC_OVERRIDE: u64 = 0b11;
const NET_ADMIN_AND_NAMESPACES: u64 = 1 << 12 | 1 << 19 | 1 << 21;
const NET_RAW_IPC_LOCK_AND_BPF: u64 = 1 << 13 | 1 << 14 | 1 << 39;

#[test]
fn every_thread_is_filtered_and_only_those_that_add_devices_have_any_capability() {
    assert_confined("tap=tap0", CHOWN_AND_DAC_OVERRIDE | NET_ADMIN_AND_NAMESPACES);
    assert_confined(
        "xdp=nic0",
        CHOWN_AND_DAC_OVERRIDE | NET_ADMIN_AND_NAMESPACES | NET_RAW_IPC_LOCK_AND_BPF,
    );
}

fn assert_confined(uplink: &str, capabilities: u64) {
    let (network, store) = (Network::enter(), FakeStore::new(image()));
    network.lay_cable(1);
    let host = Host::start(&format!(
        "--blk socket=disk.sock,path=disk.img --blk socket=fuse.sock,path={} --uplink {uplink}",
        store.path().display()
    ));
    let mut disks = ["disk.sock", "fuse.sock"].map(|socket| Disk::connect(&host, socket));
    disks.iter_mut().for_each(Disk::assert_works);

    let mut names = Vec::new();
    for status in host.threads().filter_map(|thread| fs::read_to_string(thread.join("status")).ok())
    {
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        assert_eq!([field("Seccomp:"), field("NoNewPrivs:")], ["2", "1"], "{status}");
        let allowed =
            if ["gangway", "control"].contains(&field("Name:")) { capabilities } else { 0 };
        for set in ["CapPrm:", "CapEff:", "CapInh:", "CapAmb:"] {
            assert_eq!(u64::from_str_radix(field(set), 16).unwrap() & !allowed, 0, "{status}");
        }
        names.push(field("Name:").to_owned());
    }
    for kind in ["gangway", "log", "poller", "session", "caller", "iou-wrk"] {
        assert!(names.iter().any(|name| name.starts_with(kind)), "no {kind} in {names:?}");
    }
}
