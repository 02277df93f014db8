//! `gangway serve`: builds the devices, and runs them until a signal comes.

use std::sync::Arc;

use anyhow::Context;
use gangway_blk_backend::{BlkDevice, Disk, Image, Store};
use gangway_net_backend::{Fabric, NetDevice, Uplink};
use gangway_poll::Pool;
use gangway_session::Device;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use crate::config::{BlkSpec, Config, EndpointSpec, NetSpec, StoreSpec, UplinkKind, UplinkSpec};
use crate::control::{self, Controls};
use crate::endpoint::Endpoint;
use crate::stats::{Counters, Report};
use crate::{allocator, sandbox};

pub fn run(config: Config) -> anyhow::Result<()> {
    config.check()?;
    allocator::set_up();
    let _log = sandbox::without_capabilities(start_log)?;
    raise_file_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(&config))
}

/// Lines go through a thread of their own, so that a stalled reader of the log stalls no poller.
fn start_log() -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(4096)
        .thread_name("log")
        .finish(std::io::stderr());
    tracing_subscriber::fmt().with_writer(writer).with_target(false).init();
    guard
}

/// Each queue brings up to three files, so the usual soft limit is soon reached.
fn raise_file_limit() -> anyhow::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).context("cannot raise the limit on open files")
}

async fn serve(config: &Config) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let mut host = Host::new(Pool::start(config.poll_cpus.as_ref().map_or(&[], |list| &list.0))?)?;
    for spec in &config.net {
        host.add_net(spec);
    }
    for spec in &config.uplink {
        host.add_uplink(spec)?;
    }
    // Before the disks and the sockets, so that every start shows that a device can be added within.
    sandbox::enter(&host.pollers).context("cannot confine the daemon")?;
    for spec in &config.blk {
        host.add_blk(spec)?;
    }

    // Device sockets come last, so that whoever waits for one finds everything else ready.
    let count = host.devices.len();
    if let Some(path) = &config.control {
        let controls = Controls { report: host.report, disks: host.disks.clone() };
        tokio::spawn(control::serve(control::listen(path)?, Arc::new(controls)));
    }
    let (stop, stopping) = watch::channel(());
    let mut endpoints = JoinSet::new();
    for (spec, device) in host.devices {
        endpoints.spawn(Endpoint::open(spec)?.run(device, stopping.clone()));
    }
    config.warnings().chain(host.warnings).for_each(|warning| warn!("{warning}"));
    info!("ready; vhost-user devices: {count}, uplinks: {}", config.uplink.len());

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping");
    drop(stop);
    endpoints.join_all().await;
    // Every image gets its flush, even if an earlier one fails.
    let flushes = host
        .disks
        .iter()
        .map(|disk| disk.sync().with_context(|| format!("cannot flush {}", disk.status.name)));
    flushes.fold(Ok(()), Result::and)
}

/// Everything that the daemon serves.
struct Host<'a> {
    pollers: Pool,
    fabric: Fabric,
    uplinks: Vec<Uplink>,
    disks: Vec<Arc<Disk>>,
    devices: Vec<(&'a EndpointSpec, Box<dyn Device>)>,
    report: Report,
    warnings: Vec<String>,
}

impl<'a> Host<'a> {
    fn new(pollers: Pool) -> anyhow::Result<Self> {
        Ok(Self {
            fabric: Fabric::start(&pollers).context("cannot join the pollers")?,
            pollers,
            uplinks: Vec::new(),
            disks: Vec::new(),
            devices: Vec::new(),
            report: Report::default(),
            warnings: Vec::new(),
        })
    }

    fn add_blk(&mut self, spec: &'a BlkSpec) -> anyhow::Result<()> {
        let name = &spec.endpoint.name;
        let store = match &spec.store {
            StoreSpec::Null { len } => Store::Null { len: *len },
            StoreSpec::Image { path, options } => {
                let image = Image::open(path, *options)?;
                // A refusal would let a guest keep the daemon from starting.
                if let Some(format) = image.resembles {
                    self.warnings.push(format!("{name}: {} {format}", path.display()));
                }
                Store::Image(Box::new(image))
            }
        };
        let disk = Arc::new(Disk::new(name.clone(), store, spec.options.clone()));
        self.report.add(&disk.status, Counters::Blk(Arc::clone(&disk.counters)));
        let device = BlkDevice::new(Arc::clone(&disk), self.pollers.clone());
        self.devices.push((&spec.endpoint, Box::new(device)));
        self.disks.push(disk);
        Ok(())
    }

    fn add_net(&mut self, spec: &'a NetSpec) {
        let (name, port) = (spec.endpoint.name.clone(), spec.port.clone());
        let device = NetDevice::new(name, port, spec.guest, &mut self.fabric);
        self.report.add(device.status(), Counters::Net(device.counters()));
        self.devices.push((&spec.endpoint, Box::new(device)));
    }

    fn add_uplink(&mut self, spec: &UplinkSpec) -> anyhow::Result<()> {
        let (name, port) = (spec.name.clone(), spec.port.clone());
        let uplink = match spec.kind {
            UplinkKind::Tap => Uplink::tap(name, &spec.interface, port, &mut self.fabric)?,
            UplinkKind::Xdp => Uplink::xdp(name, &spec.interface, port, &mut self.fabric)?,
        };
        self.report.add(uplink.status(), Counters::Net(uplink.counters()));
        self.uplinks.push(uplink);
        Ok(())
    }
}
