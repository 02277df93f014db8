//! Everything that the daemon serves. Its methods block, so they run off the main thread.

mod changes;
mod endpoint;
mod reload;
mod report;
mod running;
mod state;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context;
use gangway_blk_backend::Store;
use gangway_net_backend::Switches;
use gangway_poll::Pool;
pub use running::Controls;
use running::{Running, Workshop, open_store};
use state::Saved;
use tracing::{error, info, warn};

use crate::config::{self, Claims, Config, Device, Flags, Keys, Kind, Origin, Settings};

/// How long a change waits for a device to stop, so that a hung store does not hold up the next.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Entry {
    /// With its live changes.
    device: Device,
    declared: Keys,
    /// Or why it could not start.
    controls: Result<Controls, String>,
}

impl Entry {
    fn waiting(device: Device) -> Self {
        Self {
            declared: device.keys.clone(),
            device,
            controls: Err("it has not started yet".into()),
        }
    }
}

/// What only one change at a time may touch.
struct Machinery {
    workshop: Workshop,
    /// By name.
    running: HashMap<String, Running>,
    has_stopped: bool,
}

pub struct Host {
    flags: Flags,
    settings: Settings,
    pollers: Pool,
    machinery: Mutex<Machinery>,
    /// Never held for long, so that reports come while a change waits.
    entries: Mutex<Vec<Entry>>,
}

/// The devices to start with: those of the configuration, and those that were added live.
pub struct Plan {
    settings: Settings,
    entries: Vec<Entry>,
}

impl Plan {
    pub fn new(Config { settings, devices }: Config) -> anyhow::Result<Self> {
        let mut entries: Vec<Entry> = devices.into_iter().map(Entry::waiting).collect();
        for saved in settings.state_file().as_deref().map_or(Ok(Vec::new()), state::load)? {
            let is_declared = entries.iter().any(|entry| entry.declared == saved.declared);
            if saved.origin != Origin::Live && !is_declared {
                continue;
            }
            let device = Device::new(saved.kind, saved.origin, saved.keys).with_context(|| {
                format!("the state file's device {:?} is invalid", saved.declared)
            })?;
            match entries.iter_mut().find(|entry| entry.device.name() == device.name()) {
                Some(entry) if entry.declared == saved.declared => {
                    (entry.device.keys, entry.device.spec) = (device.keys, device.spec)
                }
                None if saved.origin == Origin::Live => {
                    entries.push(Entry { declared: saved.declared, ..Entry::waiting(device) })
                }
                _ => {}
            }
        }
        Ok(Self { settings, entries })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.entries.iter().map(|entry| &entry.device)
    }
}

impl Host {
    pub fn new(
        flags: Flags,
        Plan { settings, entries }: Plan,
        pollers: Pool,
    ) -> anyhow::Result<Self> {
        let switches = Switches::start(&pollers).context("cannot join the pollers")?;
        let workshop =
            Workshop { pollers: pollers.clone(), switches, keep_taps: settings.keep_taps };
        let machinery = Machinery { workshop, running: HashMap::new(), has_stopped: false }.into();
        Ok(Self { flags, settings, pollers, machinery, entries: entries.into() })
    }

    /// A device from a flag that cannot start is an error. Any other fails alone.
    pub fn start(&self) -> anyhow::Result<()> {
        let mut entries = self.entries().clone();
        self.start_waiting(&mut *self.machinery()?, &mut entries)?;
        let uplinks = entries.iter().filter(|entry| entry.device.kind == Kind::Uplink).count();
        let devices = entries.len() - uplinks;
        self.publish(entries, |_| true);
        info!("ready; vhost-user devices: {devices}, uplinks: {uplinks}");
        Ok(())
    }

    /// Every device gets its flush, even if an earlier one fails.
    pub fn stop(&self) -> anyhow::Result<()> {
        let Machinery { workshop, running, has_stopped } = &mut *self.machinery()?;
        *has_stopped = true;
        running.values_mut().for_each(Running::begin_to_stop);
        running
            .drain()
            .map(|(_, device)| workshop.stop(device, Duration::MAX))
            .fold(Ok(()), Result::and)
    }

    /// Starts the entries that do not run, uplinks first.
    fn start_waiting(
        &self,
        machinery: &mut Machinery,
        entries: &mut [Entry],
    ) -> anyhow::Result<()> {
        let mut claims = Claims::new(&self.settings);
        let (running, mut waiting): (Vec<_>, Vec<_>) =
            entries.iter_mut().partition(|entry| entry.controls.is_ok());
        // These have passed before.
        running.iter().for_each(|entry| _ = claims.add(&entry.device));
        waiting.sort_by_key(|entry| entry.device.kind != Kind::Uplink);
        // Side by side, since each may have to wait for its lock.
        let stores: Vec<anyhow::Result<Option<Store>>> = std::thread::scope(|scope| {
            let open = |entry: &&mut Entry| {
                let device = entry.device.clone();
                claims.add(&device)?;
                anyhow::Ok(
                    std::thread::Builder::new().spawn_scoped(scope, move || open_store(&device))?,
                )
            };
            let threads: Vec<_> = waiting.iter().map(open).collect();
            threads
                .into_iter()
                .map(|thread| thread?.join().expect("opening does not panic"))
                .collect()
        });
        for (entry, store) in waiting.into_iter().zip(stores) {
            match store.and_then(|store| machinery.start(&entry.device, store)) {
                Err(error) if entry.device.origin == Origin::Flag => return Err(error),
                outcome => entry.controls = outcome.map_err(|error| format!("{error:#}")),
            }
        }
        Ok(())
    }

    /// Makes `entries` the ones that reports show, and logs what is amiss with those that are new.
    fn publish(&self, mut entries: Vec<Entry>, is_new: impl Fn(&str) -> bool) {
        for Entry { device, controls, .. } in
            entries.iter().filter(|entry| is_new(entry.device.name()))
        {
            match controls {
                Err(cause) => error!("{}: failed: {cause}", device.name()),
                // A refusal would let a guest keep its disk from starting.
                Ok(Controls::Disk(disk)) => disk
                    .foreign_header()
                    .into_iter()
                    .for_each(|it| warn!("{}: {it}", device.name())),
                Ok(Controls::Port(_)) => {}
            }
        }
        let devices: Vec<Device> = entries.iter().map(|entry| entry.device.clone()).collect();
        for (name, warning) in config::warnings(&devices).filter(|(name, _)| is_new(name)) {
            warn!("{name}: {warning}");
        }
        entries.sort_by_key(|entry| entry.device.kind);
        *self.entries() = entries;
    }

    fn save(&self, entries: &[Entry]) -> anyhow::Result<()> {
        let saved = |Entry { device, declared, .. }: &Entry| {
            let Device { kind, origin, ref keys, .. } = *device;
            (origin == Origin::Live || keys != declared).then(|| Saved {
                kind,
                origin,
                declared: declared.clone(),
                keys: keys.clone(),
            })
        };
        let devices: Vec<Saved> = entries.iter().filter_map(saved).collect();
        let path = self.settings.state_file().filter(|path| !devices.is_empty() || path.exists());
        path.map_or(Ok(()), |path| state::save(&path, &devices))
    }

    /// Waits until every poller has answered.
    pub fn check_pollers(&self) -> anyhow::Result<()> {
        self.pollers.pollers().iter().try_for_each(|poller| poller.run(|| Ok(())))
    }

    fn machinery(&self) -> anyhow::Result<MutexGuard<'_, Machinery>> {
        let machinery = self.machinery.lock().expect("nothing panics under this lock");
        anyhow::ensure!(!machinery.has_stopped, "it is stopping");
        Ok(machinery)
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().expect("nothing panics under this lock")
    }
}

impl Machinery {
    fn start(&mut self, device: &Device, store: Option<Store>) -> anyhow::Result<Controls> {
        let running = self.workshop.start(device, store)?;
        let controls = running.controls.clone();
        controls.adjust(device);
        self.running.insert(device.name().to_owned(), running);
        Ok(controls)
    }

    fn stop(&mut self, name: &str) -> anyhow::Result<()> {
        self.running.remove(name).map_or(Ok(()), |running| self.workshop.stop(running, PATIENCE))
    }
}
