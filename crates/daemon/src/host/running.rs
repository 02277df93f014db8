//! Starts, adjusts and stops one device.

use std::sync::Arc;

use anyhow::Context;
use gangway_blk_backend::{BlkDevice, Disk, Image, Store};
use gangway_net_backend::{NetDevice, PortControl, Switches, Uplink};
use gangway_poll::Pool;
use gangway_session::DeviceStatus;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::endpoint::Endpoint;
use crate::config::{BlkSpec, Device, Spec, StoreSpec, UplinkKind};

/// What devices are made from.
pub(super) struct Workshop {
    pub(super) pollers: Pool,
    pub(super) switches: Switches,
    pub(super) keep_taps: bool,
}

/// The operator's hold on a device.
#[derive(Clone)]
pub enum Controls {
    Disk(Arc<Disk>),
    Port(PortControl),
}

impl Controls {
    pub fn status(&self) -> &Arc<DeviceStatus> {
        match self {
            Self::Disk(disk) => &disk.status,
            Self::Port(port) => port.status(),
        }
    }

    /// Takes over the keys that can change live.
    pub(super) fn adjust(&self, device: &Device) {
        if let Some(endpoint) = device.endpoint() {
            self.status().interrupt_delay.set(endpoint.interrupt_delay);
        }
        match (self, &device.spec) {
            (Self::Disk(disk), Spec::Blk(blk)) => {
                disk.throttle.set(blk.options.iops, blk.options.bandwidth)
            }
            (Self::Port(port), Spec::Net(net)) => {
                port.set_rates(&net.port);
                port.set_rules(&net.guest);
            }
            (Self::Port(port), Spec::Uplink(uplink)) => port.set_rates(&uplink.port),
            _ => unreachable!("a device keeps its kind"),
        }
    }
}

pub(super) struct Running {
    pub(super) controls: Controls,
    engine: Engine,
}

enum Engine {
    /// The task ends once the sender is gone, with the outcome of the last flush.
    Endpoint(Option<watch::Sender<()>>, JoinHandle<anyhow::Result<()>>),
    Uplink(Uplink),
}

/// The step that can take seconds, and that needs nothing else. `None` for a port.
pub(super) fn open_store(device: &Device) -> anyhow::Result<Option<Store>> {
    let Spec::Blk(BlkSpec { store, .. }) = &device.spec else { return Ok(None) };
    Ok(Some(match store {
        StoreSpec::Null { len } => Store::Null { len: *len },
        StoreSpec::Image { path, options } => Store::Image(Box::new(
            Image::open(path, *options).map_err(|error| device.blame("path", error))?,
        )),
    }))
}

impl Workshop {
    pub(super) fn start(
        &mut self,
        device: &Device,
        store: Option<Store>,
    ) -> anyhow::Result<Running> {
        let name = device.name().to_owned();
        let listen = |spec| {
            Endpoint::open(spec).map_err(|error| device.blame("socket", format_args!("{error:#}")))
        };
        match &device.spec {
            Spec::Blk(spec) => {
                let endpoint = listen(&spec.endpoint)?;
                let disk = Arc::new(Disk::new(
                    name,
                    store.context("a disk has a store")?,
                    spec.options.clone(),
                ));
                let served = BlkDevice::new(Arc::clone(&disk), self.pollers.clone());
                Ok(Running::serve(endpoint, Box::new(served), Controls::Disk(disk)))
            }
            Spec::Net(spec) => {
                let endpoint = listen(&spec.endpoint)?;
                let served =
                    NetDevice::new(name, spec.port.clone(), spec.guest, &mut self.switches);
                let controls = Controls::Port(served.control());
                Ok(Running::serve(endpoint, Box::new(served), controls))
            }
            Spec::Uplink(spec) => {
                let (port, switches) = (spec.port.clone(), &mut self.switches);
                let uplink = match spec.kind {
                    UplinkKind::Tap => {
                        Uplink::tap(name, &spec.interface, self.keep_taps, port, switches)
                            .map_err(anyhow::Error::from)
                    }
                    UplinkKind::Xdp => Uplink::xdp(name, &spec.interface, port, switches)
                        .map_err(anyhow::Error::from),
                };
                let uplink = uplink.map_err(|error| device.blame(spec.kind.key(), error))?;
                Ok(Running {
                    controls: Controls::Port(uplink.port.clone()),
                    engine: Engine::Uplink(uplink),
                })
            }
        }
    }

    /// Waits for the device's I/O and its flush. After `patience`, those go on in the background.
    pub(super) fn stop(
        &mut self,
        running: Running,
        patience: std::time::Duration,
    ) -> anyhow::Result<()> {
        let task = match running.engine {
            Engine::Uplink(uplink) => {
                uplink.remove(&mut self.switches);
                return Ok(());
            }
            Engine::Endpoint(sender, task) => {
                drop(sender);
                task
            }
        };
        let ended = Handle::current().block_on(tokio::time::timeout(patience, task));
        let name = &running.controls.status().name;
        ended.ok().with_context(|| format!("{name} still waits for its store or its VMM"))???;
        if let Controls::Port(port) = &running.controls {
            self.switches.remove_port(port);
        }
        Ok(())
    }
}

impl Running {
    fn serve(
        endpoint: Endpoint,
        device: Box<dyn gangway_session::Device>,
        controls: Controls,
    ) -> Self {
        let ((sender, stop), to_flush) = (watch::channel(()), controls.clone());
        let task = tokio::spawn(async move {
            endpoint.run(device, stop).await;
            let Controls::Disk(disk) = to_flush else { return Ok(()) };
            let flush =
                move || disk.sync().with_context(|| format!("cannot flush {}", disk.status.name));
            tokio::task::spawn_blocking(flush).await?
        });
        Self { controls, engine: Engine::Endpoint(Some(sender), task) }
    }

    /// Lets many devices stop side by side.
    pub(super) fn begin_to_stop(&mut self) {
        if let Engine::Endpoint(sender, _) = &mut self.engine {
            *sender = None;
        }
    }
}
