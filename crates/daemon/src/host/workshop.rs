//! The steps that put a device together and take it apart. Each may block.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Context;
use gangway_blk_backend::{
    BlkDevice, BlkOptions, Disk, Format, Image, OnFull, PastGuests, Store, hand_over_on_request,
};
use gangway_net_backend::{IfMissing, NicUplink, Switches};
use gangway_poll::Pool;
use gangway_session::Trouble;

use super::controls::Controls;
use super::endpoint::Endpoint;
use crate::config::{BlkSpec, Device, EndpointSpec, Settings, Spec, StoreSpec, UplinkKind};
use crate::forwarding::Forwarding;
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
    pub(super) fn of(device: &Device, key: &str, cause: impl Display, is_busy: bool) -> Self {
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
    /// For an uplink's TAP.
    pub(super) if_missing: IfMissing,
    pub(super) control: Option<PathBuf>,
    pub(super) forwarding: Forwarding,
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
    /// What the operator should know of its start.
    pub(super) warnings: Vec<String>,
}

pub(super) enum Engine {
    Endpoint(Endpoint),
    /// Its port is with its link's keeper.
    Tap,
    Nic(NicUplink),
}

impl Workshop {
    pub(super) fn new(settings: &Settings, pollers: Pool) -> anyhow::Result<Self> {
        Ok(Self {
            switches: Switches::start(&pollers).context("cannot join the pollers")?,
            pollers,
            if_missing: if settings.keep_taps { IfMissing::MakeToKeep } else { IfMissing::Make },
            control: settings.control.clone(),
            forwarding: Forwarding::new(settings),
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
        let (name, on_full) = (device.name(), self.on_full(spec));
        let store = match &spec.store {
            StoreSpec::Null { len } => Store::Null { len: *len },
            StoreSpec::Image { path, options } => {
                let image = Image::open(path, options).map_err(|error| Failure {
                    is_busy: error.is_busy(),
                    ..device.blame_image(&error).into()
                })?;
                // Under the lock, so that no daemon is still moving it.
                self.forwarding.refuse_if_moved(device)?;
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

    fn on_full(&self, spec: &BlkSpec) -> Option<OnFull> {
        let is_qcow2 = matches!(&spec.store, StoreSpec::Image { options, .. } if options.format == Some(Format::Qcow2));
        spec.on_full.or(self.on_full).or(is_qcow2.then_some(OnFull::Wait))
    }

    fn warnings(&self, spec: &BlkSpec, disk: &Disk) -> Vec<String> {
        let Some(image) = disk.image() else { return Vec::new() };
        let is_unguarded = self.on_full(spec).is_none() && !spec.options.read_only;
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
        match (&device.spec, parts.disk.clone()) {
            (Spec::Blk(spec), Some(disk)) => {
                let (warnings, socket) = (self.warnings(spec, &disk), listen(&spec.endpoint)?);
                let past = Arc::clone(self.past_guests().entry(key(&spec.endpoint)).or_default());
                let served = BlkDevice::new(Arc::clone(&disk), self.pollers.clone(), past);
                let engine = Engine::Endpoint(Endpoint::new(socket, Box::new(served)));
                Ok(Running { controls: Controls::Disk(disk), engine, warnings })
            }
            (Spec::Net(spec), _) => self.launch_port(device, spec, || listen(&spec.endpoint)),
            (Spec::Uplink(spec), _) if spec.kind == UplinkKind::Tap => {
                self.launch_tap(device, spec)
            }
            (Spec::Uplink(spec), _) => self.launch_nic(device, spec),
            (Spec::Blk(_), None) => unreachable!("a disk's parts have the disk"),
        }
    }

    /// Its VMM must have been sent away. With `is_last`, the process is about to end, so what only
    /// takes up memory is left.
    pub(super) fn dismantle(&self, running: Running, is_last: bool) -> anyhow::Result<()> {
        let Running { controls, engine, .. } = running;
        match (engine, &controls) {
            (Engine::Nic(uplink), _) => uplink.remove(&self.switches),
            (engine, Controls::Disk(disk)) => {
                drop(engine);
                return disk.close().with_context(|| format!("cannot flush {}", disk.status.name));
            }
            (Engine::Endpoint(_), _) if is_last => return Ok(()),
            (Engine::Endpoint(endpoint), Controls::Port(port, _)) => {
                drop(endpoint);
                self.switches.remove_port(port);
            }
            (Engine::Tap, _) => {}
        }
        if let Some(tap) = controls.link().and_then(|link| link.tap()) {
            tap.port.remove(&self.switches);
            if !is_last {
                tap.note.write(None);
            }
        }
        Ok(())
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
