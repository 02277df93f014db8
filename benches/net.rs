//! The switch against DPDK's vhost backend, with DPDK's virtio-user as the client.

use std::fs;
use std::path::Path;
use std::thread::sleep;

use gangway_rig::{Pages, Process, VirtioUser, testpmd};

use crate::rounds::{Contender, compare};
use crate::{Bench, MEASURE, WARM_UP};

const SOCKETS: [&str; 2] = ["a.sock", "b.sock"];
const HUGE_PAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
/// For the client and the peer, 256 MiB each.
const HUGE_PAGES_NEEDED: u64 = 256;

pub fn port_to_port(bench: &Bench, frame_len: usize) -> String {
    let _pages = HugePages::reserve();
    let ours = || {
        let directory = tempfile::tempdir().expect("no temporary directory");
        let _daemon = bench.start_daemon(
            directory.path(),
            &SOCKETS.map(|socket| format!("--net socket={socket}")).join(" "),
        );
        load(bench, directory.path(), frame_len)
    };
    let theirs = || {
        let directory = tempfile::tempdir().expect("no temporary directory");
        let _peer = start_peer(bench, directory.path());
        load(bench, directory.path(), frame_len)
    };
    let contenders = [
        Contender { name: "gangway".into(), measure: Box::new(ours) },
        Contender {
            name: "DPDK testpmd, net_vhost, io forwarding".into(),
            measure: Box::new(theirs),
        },
    ];
    compare("Mpps", &contenders)
}

fn start_peer(bench: &Bench, directory: &Path) -> Process {
    let mut peer = testpmd(&bench.network, directory, bench.backend_cpu, Pages::Huge);
    peer.args([0, 1].map(|port| format!("--vdev=net_vhost{port},iface={}", SOCKETS[port])));
    peer.args(["--", "--forward-mode=io", "--total-num-mbufs=8192"]);
    let mut peer = Process::spawn(peer, directory, "vhost");
    peer.hear_until("Press enter to exit");
    peer
}

/// Returns millions of frames a second, both ways together.
fn load(bench: &Bench, directory: &Path, frame_len: usize) -> f64 {
    let testpmd = testpmd(&bench.network, directory, bench.client_cpu, Pages::Huge);
    let options = "queue_size=256,packed_vq=0,mrg_rxbuf=1,in_order=0";
    let arguments = format!("--rxd=256 --txd=256 --txpkts={frame_len}");
    let mut client = VirtioUser::start(testpmd, directory, SOCKETS, options, &arguments);
    // Lost frames are never replaced, so let the backend settle before the first are sent.
    sleep(WARM_UP);
    client.circulate();
    sleep(WARM_UP);
    let (before, start) = client.received();
    sleep(MEASURE);
    let (after, end) = client.received();
    assert!(after > before, "no frames are going round");
    (after - before) as f64 / (end - start).as_secs_f64() / 1e6
}

/// DPDK gets the huge pages that it is made for. Those that we add are given back.
struct HugePages {
    total_before: u64,
}

impl HugePages {
    fn reserve() -> Self {
        let reserved = Self { total_before: Self::read("nr_hugepages") };
        Self::set_total(
            reserved.total_before + HUGE_PAGES_NEEDED.saturating_sub(Self::read("free_hugepages")),
        );
        assert!(
            Self::read("free_hugepages") >= HUGE_PAGES_NEEDED,
            "the kernel cannot find 512 MiB of huge pages"
        );
        reserved
    }

    fn read(name: &str) -> u64 {
        let text = fs::read_to_string(format!("{HUGE_PAGES}/{name}"))
            .expect("this kernel has no 2 MiB pages");
        text.trim().parse().expect("it is a number")
    }

    fn set_total(count: u64) {
        fs::write(format!("{HUGE_PAGES}/nr_hugepages"), count.to_string())
            .expect("reserving huge pages takes root");
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        Self::set_total(self.total_before);
    }
}
