//! The switch against DPDK's vhost backend, with DPDK's virtio-user as the client.

mod library;
mod merging;

use std::path::Path;
use std::thread::sleep;
use std::time::Instant;

use gangway_rig::{Process, wait_until};
pub use library::{Subject, udp_echo};
pub use merging::{many_flows, round_trips};

use crate::Bench;
use crate::bench::scratch;
use crate::dpdk::{SETTLE, SPLIT, million_a_second, start_client, start_dpdk};
use crate::huge_pages::HugePages;
use crate::relay::Relay;
use crate::report::Table;
use crate::rounds::Contender;

const FIRST_PORT: &str = "--net socket=a.sock,mac=02:00:00:00:01:00";

pub fn port_to_port(bench: &Bench, frame_len: usize, ring: &str) -> Vec<Table> {
    let second_port = ["--net socket=b.sock,mac=02:00:00:00:01:01", "net_vhost1,iface=b.sock"];
    race(bench, second_port, None, |directory, relay| {
        let mut client =
            start_client(bench, directory, &["a.sock", "b.sock"], frame_len, ring, "paired");
        sleep(SETTLE);
        client.circulate();
        million_a_second(relay, || client.received())
    })
}

/// The frames are for no address of the host, so it drops each as soon as it has counted it.
pub fn into_tap(bench: &Bench, frame_len: usize) -> Vec<Table> {
    let second_port = ["--uplink tap=tap0", "net_tap0,iface=tap0"];
    race(bench, second_port, bench.options.cloud_hypervisor.as_deref(), |directory, _| {
        let mut client = start_client(bench, directory, &["a.sock"], frame_len, SPLIT, "paired");
        client.flood();
        million_a_second(Relay::ALONE, || (bench.network.received("tap0"), Instant::now()))
    })
}

/// Runs `load` on each backend. Each serves a.sock, and a second port that it spells in its own way.
fn race(
    bench: &Bench,
    [ours, theirs]: [&str; 2],
    cloud_hypervisor: Option<&Path>,
    load: impl Fn(&Path, Relay<'_>) -> f64,
) -> Vec<Table> {
    let _pages = HugePages::reserve();
    let gangway = Contender::relayed("gangway", |relay| {
        let directory = scratch();
        let _daemon = bench.start_daemon(directory.path(), &format!("{FIRST_PORT} {ours}"));
        [load(directory.path(), relay)]
    });
    let dpdk = Contender::relayed("DPDK", |relay| {
        let directory = scratch();
        let _peer = start_dpdk(bench, directory.path(), ["net_vhost0,iface=a.sock", theirs], "");
        [load(directory.path(), relay)]
    });
    let mut contenders = vec![gangway, dpdk];
    contenders.extend(cloud_hypervisor.map(|programs| {
        Contender::relayed("cloud-hypervisor", |relay| {
            // A TAP outlives its last backend for a moment, and this one would not wait.
            wait_until("the TAP is free", || !bench.network.ip("link").contains("tap0"));
            let directory = scratch();
            let peer =
                bench.peer(programs.join("vhost_user_net"), "--net-backend socket=a.sock,tap=tap0");
            let mut peer = Process::spawn(peer, directory.path(), "peer");
            peer.wait_until_ready(|_| directory.path().join("a.sock").exists());
            [load(directory.path(), relay)]
        })
    }));
    bench.compare(&["Mpps"], &contenders)
}
