//! DPDK's testpmd, as a vhost-user-net client that shares no code with ours.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::{Network, Process, command};

#[derive(Clone, Copy)]
pub enum Pages {
    Ordinary,
    /// Each process needs 256 MiB of them.
    Huge,
}

/// A testpmd with no PCI devices, whose threads all run on `cpu`. `--vdev`s and `--` come next.
pub fn testpmd(_: &Network, directory: &Path, cpu: usize, pages: Pages) -> Command {
    let memory = match pages {
        Pages::Ordinary => "--no-huge --no-shconf",
        Pages::Huge => "--in-memory --single-file-segments",
    };
    // The main lcore only reads commands, so it takes nothing from the forwarding one.
    let mut testpmd = command(
        "stdbuf",
        &format!(
            "-oL dpdk-testpmd --lcores 0@{cpu},1@{cpu} --no-pci --no-telemetry -m 256 {memory}"
        ),
    );
    testpmd.env("RUNTIME_DIRECTORY", directory);
    testpmd
}

/// Loads the driver that `make dpdk-driver` builds.
pub fn use_our_driver(testpmd: &mut Command) -> &mut Command {
    // By name, since DPDK refuses a path below a directory that all may write, such as /tmp.
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target");
    testpmd.env("LD_LIBRARY_PATH", directory).args(["-d", "librte_net_gangway.so"])
}

/// One or two virtio-user ports. Whatever arrives on one is sent from the other.
pub struct VirtioUser(Process);

impl VirtioUser {
    /// `options` go to both ports, and `arguments` to testpmd.
    pub fn start(
        mut testpmd: Command,
        directory: &Path,
        sockets: &[&str],
        options: &str,
        arguments: &str,
    ) -> Self {
        for (port, socket) in sockets.iter().enumerate() {
            testpmd.arg(format!(
                "--vdev=net_virtio_user{port},path={socket},mac=02:00:00:00:01:0{port},{options}"
            ));
        }
        Self::launch(testpmd, directory, sockets.len(), arguments)
    }

    /// The same on our driver, in virtio-user's place.
    pub fn start_on_our_driver(
        mut testpmd: Command,
        directory: &Path,
        sockets: &[&str],
        arguments: &str,
    ) -> Self {
        use_our_driver(&mut testpmd);
        for (port, socket) in sockets.iter().enumerate() {
            testpmd.arg(format!(
                "--vdev=net_gangway{port},device={socket},mac=02:00:00:00:01:0{port}"
            ));
        }
        Self::launch(testpmd, directory, sockets.len(), arguments)
    }

    fn launch(mut testpmd: Command, directory: &Path, wanted: usize, arguments: &str) -> Self {
        let peers = "--eth-peer=0,02:00:00:00:01:01 --eth-peer=1,02:00:00:00:01:00";
        testpmd.args(
            format!("-- -i --total-num-mbufs=8192 --no-flush-rx {peers} {arguments}")
                .split_whitespace(),
        );
        let mut process = Process::spawn(testpmd, directory, "virtio-user");
        let banner = process.hear_until("Done");
        let ports = banner.iter().filter(|line| line.contains(": 02:00:00:00:01:0")).count();
        assert_eq!(ports, wanted, "a port did not connect:\n{}", banner.join("\n"));
        Self(process)
    }

    /// Forwards frames unchanged.
    pub fn bridge(&mut self) {
        self.begin("io", "start");
    }

    /// Keeps 256 frames going from one port, through the backend, to the other.
    pub fn circulate(&mut self) {
        self.circulate_bursts(4);
    }

    /// Like `circulate`, with so many bursts from each queue of each port.
    pub fn circulate_bursts(&mut self, bursts: usize) {
        self.begin("mac", &format!("start tx_first {bursts}"));
    }

    /// Has each port answer UDP, with `under_way` datagrams: one, or a multiple of 64. This takes
    /// `--port-topology=loop`.
    pub fn echo(&mut self, under_way: usize) {
        if under_way == 1 {
            // Each port sends one, and the switch drops that which is for its own sender.
            self.0.say("set eth-peer 1 02:00:00:00:01:01\nset burst 1");
        }
        self.begin("5tswap", &format!("start tx_first {}", under_way.div_ceil(64)));
    }

    /// Sends as fast as the backend takes frames.
    pub fn flood(&mut self) {
        self.begin("txonly", "start");
    }

    fn begin(&mut self, engine: &str, start: &str) {
        self.0.say(&format!("set fwd {engine}\n{start}"));
        self.0.hear_until("nb forwarding cores");
    }

    /// Stops forwarding, and returns the frames that each queue has received, of those that got
    /// any. testpmd tells that only of ports with several queues.
    pub fn stop(&mut self) -> Vec<u64> {
        self.0.say("stop");
        let lines = self.0.hear_until("Accumulated forward statistics");
        let queues = lines.windows(2).filter(|pair| pair[0].contains("Forward Stats for RX Port"));
        let count = |pair: &[String]| pair[1].split_whitespace().nth(1)?.parse().ok();
        queues.map(|pair| count(pair).expect("testpmd prints a count")).collect()
    }

    /// The frames that both ports have received so far, and the time.
    pub fn received(&mut self) -> (u64, Instant) {
        self.0.say("show port stats all");
        let mut port = || {
            let lines = self.0.hear_until("RX-packets:");
            let count =
                lines.last().and_then(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok());
            count.expect("testpmd prints a count")
        };
        (port() + port(), Instant::now())
    }
}
