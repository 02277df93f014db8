//! The steps that put a device together and take it apart. Each may block.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Context;
use gangway_blk_backend::{
    BlkDevice, BlkOptions, Disk, Image, OnFull, PastGuests, Store, hand_over_on_request,
};
use gangway_net_backend::{NetDevice, Switches, Uplink};
use gangway_poll::Pool;
use gangway_session::Trouble;

use super::controls::Controls;
use super::endpoint::Endpoint;
use crate::config::{
    BlkSpec, Device, EndpointSpec, Settings, Spec, StoreSpec, UplinkKind, UplinkSpec,
};
use crate::sandbox;
use crate::socket::{Access, InUse};

/// Why a device has not started.
#[derive(Clone)]
pub(super) struct Failure {
    pub(super) cause: String,
    /// Something else has what it needs, and may be about to let go.
    pub(super) is_busy: bool,
}

impl Failure {
    fn of(device: &Device, key: &str, cause: impl Display, is_busy: bool) -> Self {
        Self { is_busy, ..device.blame(key, cause).into() }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { cause: format!("{error:#}"), is_busy: false }
    }
}

/// What devices are made from.
pub(super) struct Workshop {
    pub(super) pollers: Pool,
    pub(super) switches: Switches,
    keep_taps: bool,
    on_full: Option<OnFull>,
    /// By socket, for as long as a guest may come back there.
    past_guests: Mutex<HashMap<PathBuf, Arc<PastGuests>>>,
}

/// The parts of a device that others can keep waiting. Nobody sees them yet, so they can be dropped.
pub(super) struct Parts {
    access: Access,
    disk: Option<Arc<Disk>>,
}

pub(super) struct Running {
    pub(super) controls: Controls,
    pub(super) engine: Engine,
}

pub(super) enum Engine {
    Endpoint(Endpoint),
    Uplink(Uplink),
}

impl Workshop {
    pub(super) fn new(settings: &Settings, pollers: Pool) -> anyhow::Result<Self> {
        Ok(Self {
            switches: Switches::start(&pollers).context("cannot join the pollers")?,
            pollers,
            keep_taps: settings.keep_taps,
            on_full: settings.on_full,
            past_guests: Mutex::default(),
        })
    }

    pub(super) fn prepare(&self, device: &Device) -> Result<Parts, Failure> {
        let access = device.access()?;
        let Spec::Blk(spec) = &device.spec else { return Ok(Parts { access, disk: None }) };
        Ok(Parts { access, disk: Some(self.open_disk(device, spec)?) })
    }

    fn open_disk(&self, device: &Device, spec: &BlkSpec) -> Result<Arc<Disk>, Failure> {
        let (name, on_full) = (device.name(), spec.on_full.or(self.on_full));
        let store = match &spec.store {
            StoreSpec::Null { len } => Store::Null { len: *len },
            StoreSpec::Image { path, options } => {
                let image = Image::open(path, *options)
                    .map_err(|error| Failure::of(device, "path", &error, error.is_busy()))?;
                Store::Image(Box::new(image))
            }
        };
        let options =
            BlkOptions { on_full: on_full.unwrap_or(OnFull::Fail), ..spec.options.clone() };
        let disk = Arc::new(Disk::new(name.to_owned(), store, options));
        hand_over_on_request(&disk, || _ = sandbox::drop_capabilities())
            .map_err(|_| anyhow::Error::msg(Trouble::out_of_threads().cause))?;
        Ok(disk)
    }

    /// What the operator should know of a disk that has started.
    pub(super) fn warnings(&self, device: &Device, parts: &Parts) -> Vec<String> {
        let (Spec::Blk(spec), Some(image)) =
            (&device.spec, parts.disk.as_ref().and_then(|it| it.image()))
        else {
            return Vec::new();
        };
        let is_unguarded = spec.on_full.or(self.on_full).is_none() && !spec.options.read_only;
        let is_sparse = || image.holes_and_room().is_ok_and(|(holes, _)| holes > 0);
        let sparse = "its image is sparse, and if its store fills up, the guest loses writes: set on-full=wait";
        // A refusal for the header would let a guest keep its disk from starting.
        image
            .foreign_header()
            .into_iter()
            .chain((is_unguarded && is_sparse()).then(|| sparse.into()))
            .collect()
    }

    pub(super) fn launch(&self, device: &Device, parts: Parts) -> Result<Running, Failure> {
        let listen = |spec: &EndpointSpec| {
            Endpoint::listen(spec, parts.access).map_err(|error| {
                Failure::of(device, "socket", format_args!("{error:#}"), error.is::<InUse>())
            })
        };
        Ok(match (&device.spec, parts.disk.clone()) {
            (Spec::Blk(spec), Some(disk)) => {
                let socket = listen(&spec.endpoint)?;
                let past = Arc::clone(self.past_guests().entry(key(&spec.endpoint)).or_default());
                let served = BlkDevice::new(Arc::clone(&disk), self.pollers.clone(), past);
                let engine = Engine::Endpoint(Endpoint::new(socket, Box::new(served)));
                Running { controls: Controls::Disk(disk), engine }
            }
            (Spec::Net(spec), _) => {
                let (socket, name) = (listen(&spec.endpoint)?, device.name().to_owned());
                let served = NetDevice::new(name, spec.port.clone(), spec.guest, &self.switches);
                let controls = Controls::Port(served.control());
                Running {
                    controls,
                    engine: Engine::Endpoint(Endpoint::new(socket, Box::new(served))),
                }
            }
            (Spec::Uplink(spec), _) => {
                let uplink = self.open_uplink(device, spec)?;
                Running {
                    controls: Controls::Port(uplink.port.clone()),
                    engine: Engine::Uplink(uplink),
                }
            }
            (Spec::Blk(_), None) => unreachable!("a disk's parts have the disk"),
        })
    }

    fn open_uplink(&self, device: &Device, spec: &UplinkSpec) -> Result<Uplink, Failure> {
        let (name, port, key) = (spec.name.clone(), spec.port.clone(), spec.kind.key());
        match spec.kind {
            UplinkKind::Tap => {
                Uplink::tap(name, &spec.interface, self.keep_taps, port, &self.switches)
                    .map_err(|error| Failure::of(device, key, &error, error.is_busy()))
            }
            UplinkKind::Xdp => Uplink::xdp(name, &spec.interface, port, &self.switches)
                .map_err(|error| Failure::of(device, key, &error, error.is_busy())),
        }
    }

    /// Its VMM must have been sent away. With `is_last`, the process is about to end, so what only
    /// takes up memory is left.
    pub(super) fn dismantle(&self, running: Running, is_last: bool) -> anyhow::Result<()> {
        let Running { controls, engine } = running;
        match (engine, &controls) {
            (Engine::Uplink(uplink), _) => {
                uplink.remove(&self.switches);
                Ok(())
            }
            (Engine::Endpoint(endpoint), Controls::Disk(disk)) => {
                drop(endpoint);
                disk.close().with_context(|| format!("cannot flush {}", disk.status.name))
            }
            (Engine::Endpoint(endpoint), Controls::Port(port)) => {
                drop(endpoint);
                if !is_last {
                    self.switches.remove_port(port);
                }
                Ok(())
            }
        }
    }

    /// For a device that stops with no VMM left to come back.
    pub(super) fn forget_guests(&self, device: &Device) {
        device.endpoint().map(|endpoint| self.past_guests().remove(&key(endpoint)));
    }

    fn past_guests(&self) -> MutexGuard<'_, HashMap<PathBuf, Arc<PastGuests>>> {
        self.past_guests.lock().expect("nothing panics under this lock")
    }
}

fn key(endpoint: &EndpointSpec) -> PathBuf {
    std::path::absolute(&endpoint.socket).unwrap_or(endpoint.socket.clone())
}
