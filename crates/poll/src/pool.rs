//! Starts the poller threads and pins them.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::doorbell::Doorbell;
use crate::reactor::Reactor;
use crate::worker::Worker;
use crate::{Poller, Spin, eventfd};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot poll on CPU {0}: it does not exist, or this process may not use it")]
    UnusableCpu(usize),
    #[error(
        "io_uring is forbidden here: see the sysctl kernel.io_uring_disabled, and any seccomp filter"
    )]
    UringForbidden,
    #[error("cannot set up io_uring, which needs Linux 6.1 or later: {0}")]
    Uring(io::Error),
    #[error(
        "cannot set up Linux AIO, which sends the interrupts; see the sysctl fs.aio-max-nr: {0}"
    )]
    Aio(io::Error),
    #[error("cannot start a poller: {0}")]
    Thread(#[from] io::Error),
}

/// The fixed set of pollers that serves every queue.
#[derive(Clone)]
pub struct Pool(Arc<[Poller]>);

impl Pool {
    /// Starts a poller on each of `cpus`, or on the last usable CPU if there are none.
    pub fn start(cpus: &[usize], spin: Spin) -> Result<Self, StartError> {
        eventfd::prepare().map_err(StartError::Aio)?;
        let affinity = sched_getaffinity(None).map_err(io::Error::from)?;
        let usable: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu)).collect();
        let cpus = if cpus.is_empty() { &usable[usable.len() - 1..] } else { cpus };
        // A poller makes way for its own helpers, so they need not wait where a vCPU is busy.
        let spare = usable.iter().copied().filter(|cpu| !cpus.contains(cpu));
        let pollers =
            cpus.iter().map(|&cpu| spawn(cpu, spare.clone().chain([cpu]).collect(), spin));
        pollers.collect::<Result<_, _>>().map(Self)
    }

    pub fn pollers(&self) -> &[Poller] {
        &self.0
    }

    /// The poller with the fewest tasks.
    pub fn least_loaded(&self) -> &Poller {
        self.0.iter().min_by_key(|poller| poller.task_count()).expect("a pool is never empty")
    }
}

fn spawn(cpu: usize, helper_cpus: Vec<usize>, spin: Spin) -> Result<Poller, StartError> {
    let doorbell = Doorbell::new()?;
    let (commands, inbox) = mpsc::channel();
    let busy_nanos = Arc::default();
    let poller = Poller::new(commands, Arc::clone(&doorbell), cpu, Arc::clone(&busy_nanos));

    let (report, started) = mpsc::channel();
    thread::Builder::new().name(format!("poller-{cpu}")).spawn(move || {
        let report = |outcome| report.send(outcome).expect("`spawn` is waiting");
        match prepare_thread(cpu, &helper_cpus, Arc::clone(&doorbell)) {
            Ok(reactor) => {
                report(Ok(()));
                Worker::run(reactor, &inbox, doorbell, spin, &busy_nanos);
            }
            Err(error) => report(Err(error)),
        }
    })?;
    started.recv().expect("a poller reports its start").map(|()| poller)
}

fn prepare_thread(
    cpu: usize,
    helper_cpus: &[usize],
    doorbell: Arc<Doorbell>,
) -> Result<Reactor, StartError> {
    // The kernel decides, not the inherited mask: that leaves out CPUs set aside with `isolcpus`.
    let mut pin = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        pin.set(cpu);
    }
    sched_setaffinity(None, &pin).map_err(|_| StartError::UnusableCpu(cpu))?;

    Reactor::new(helper_cpus, &doorbell).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => StartError::UringForbidden,
        _ => StartError::Uring(error),
    })
}
