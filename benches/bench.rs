//! Where a benchmark runs: its network, its CPUs and its clock.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gangway_rig::{Daemon, Network, command, usable_cpus};
use rustix::process::{Pid, Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};
use tempfile::TempDir;

use crate::Options;

pub const BINARY: &str = env!("CARGO_BIN_EXE_gangway");
pub const WARM_UP: Duration = Duration::from_millis(100);

pub struct Bench {
    pub options: Options,
    pub network: Network,
    /// Also a guest's.
    pub client_cpu: usize,
    pub backend_cpu: usize,
    /// For the host that a guest talks to. With two CPUs, it is the client's.
    remote_cpu: usize,
    daemon: RefCell<PathBuf>,
}

impl Bench {
    /// Moves this thread to the client's CPU, and to a network of its own.
    pub fn set_up(options: Options) -> Self {
        let cpus = usable_cpus();
        let [.., client_cpu, backend_cpu] = cpus[..] else {
            panic!("the benchmarks need two CPUs")
        };
        pin(client_cpu);
        // Each client has several files.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).expect("that is allowed");
        let remote_cpu = cpus[cpus.len().saturating_sub(3)];
        println!("Client on CPU {client_cpu}, backend on CPU {backend_cpu}");
        let daemon = RefCell::new(BINARY.into());
        Self { options, network: Network::enter(), client_cpu, backend_cpu, remote_cpu, daemon }
    }

    /// Every thread of the daemon shares the backend's core, as the peers' threads do.
    pub fn start_daemon(&self, directory: &Path, devices: &str) -> Daemon {
        Daemon::start_on(self.backend_cpu, &self.daemon.borrow(), directory, devices)
    }

    /// Has `work` start this build of the daemon.
    pub fn with_daemon<R>(&self, program: &Path, work: impl FnOnce() -> R) -> R {
        let ours = self.daemon.replace(program.into());
        let result = work();
        self.daemon.replace(ours);
        result
    }

    pub fn peer(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut taskset = command("taskset", &format!("--cpu-list {}", self.backend_cpu));
        taskset.arg(program).args(arguments.split_whitespace());
        taskset
    }

    /// Runs `work`, and all that it starts, on the CPU of a guest's remote host.
    pub fn as_remote<R>(&self, work: impl FnOnce() -> R) -> R {
        self.on_cpu(self.remote_cpu, work)
    }

    /// Runs `work`, and all that it starts, on the backend's CPU.
    pub fn as_backend<R>(&self, work: impl FnOnce() -> R) -> R {
        self.on_cpu(self.backend_cpu, work)
    }

    fn on_cpu<R>(&self, cpu: usize, work: impl FnOnce() -> R) -> R {
        pin(cpu);
        let result = work();
        pin(self.client_cpu);
        result
    }
}

fn pin(cpu: usize) {
    pin_thread(None, cpu);
}

/// `None` is this thread.
pub fn pin_thread(thread: Option<Pid>, cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(thread, &only).expect("the CPU is usable");
}

pub fn scratch() -> TempDir {
    tempfile::tempdir().expect("no temporary directory")
}

/// The median and the 99th percentile, in µs.
pub fn percentiles(mut times: Vec<Duration>) -> [f64; 2] {
    times.sort();
    [50, 99].map(|rank| times[times.len() * rank / 100].as_secs_f64() * 1e6)
}
