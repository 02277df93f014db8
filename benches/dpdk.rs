//! DPDK's testpmd, as a peer and as a client.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gangway_rig::{Pages, Process, VirtioUser, testpmd};

use crate::Bench;
use crate::relay::Relay;

pub const SPLIT: &str = "packed_vq=0,in_order=0";
pub const SPLIT_IN_ORDER: &str = "packed_vq=0,in_order=1";
pub const PACKED: &str = "packed_vq=1,in_order=0";
pub const PACKED_IN_ORDER: &str = "packed_vq=1,in_order=1";

/// Lost frames are never replaced, so the backend has this long before the first are sent.
pub const SETTLE: Duration = Duration::from_millis(500);

/// A testpmd on the backend's core that forwards between two `ports`.
pub fn start_dpdk(bench: &Bench, directory: &Path, ports: [&str; 2], arguments: &str) -> Process {
    let mut peer = testpmd(&bench.network, directory, bench.backend_cpu, Pages::Huge);
    peer.args(ports.map(|port| format!("--vdev={port}")));
    peer.args(["--", "--forward-mode=io", "--total-num-mbufs=8192"]);
    peer.args(arguments.split_whitespace());
    let mut peer = Process::spawn(peer, directory, "vhost");
    peer.hear_until("Press enter to exit");
    peer
}

pub fn start_client(
    bench: &Bench,
    directory: &Path,
    sockets: &[&str],
    frame_len: usize,
    ring: &str,
    topology: &str,
) -> VirtioUser {
    let testpmd = testpmd(&bench.network, directory, bench.client_cpu, Pages::Huge);
    let options = format!("queue_size=256,mrg_rxbuf=1,{ring}");
    let arguments = format!("--rxd=256 --txd=256 --txpkts={frame_len} --port-topology={topology}");
    VirtioUser::start(testpmd, directory, sockets, &options, &arguments)
}

pub fn million_a_second(relay: Relay<'_>, mut count: impl FnMut() -> (u64, Instant)) -> f64 {
    relay.mean(|period| {
        let (before, start) = count();
        sleep(period);
        let (after, end) = count();
        (after - before) as f64 / (end - start).as_secs_f64() / 1e6
    })
}
