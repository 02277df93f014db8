//! Everything that the daemon serves. Each device has a life of its own, and the host gives the orders.
//!
//! All of this runs on the main thread, and hands whatever may block to another.

mod changes;
mod controls;
mod copies;
mod endpoint;
mod life;
mod link;
mod moves;
mod plan;
mod ports;
mod reload;
mod report;
mod saver;
mod shutdown;
mod state;
mod tap_notes;
mod tenants;
mod workshop;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context;
pub use controls::Controls;
use gangway_poll::Pool;
use life::{Life, Order, Phase, World};
pub use plan::Plan;
use saver::Saver;
use state::Saved;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};
use workshop::Workshop;

use crate::config::{self, Claims, Device, Flags, Keys, Kind, Origin, Settings, Whereabouts};
use crate::inspect::survey;
use crate::threads::gather;

/// How long a silent file system holds up the look for clashes. They are then found as devices start.
const SURVEY_PATIENCE: Duration = Duration::from_millis(250);
/// A device that takes this much longer than the others to start is no longer waited for.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(1);
/// How long a change waits for a device to stop, and for the state file.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Entry {
    life: Arc<Life>,
    /// Its keys before any live change.
    declared: Keys,
}

#[derive(Default)]
struct Roster {
    /// In the order of the reports.
    entries: Vec<Entry>,
    /// By name, the devices that are being added. They count only once they run.
    on_trial: HashMap<String, Arc<Life>>,
    /// Those that have been told to stop, and may not have yet.
    removed: Vec<Arc<Life>>,
    is_stopping: bool,
}

impl Roster {
    fn enter(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
        self.entries.sort_by_cached_key(|entry| entry.life.device().kind);
    }

    fn position(&self, name: &str) -> anyhow::Result<usize> {
        let found = self.entries.iter().position(|entry| entry.life.device().name() == name);
        found.with_context(|| format!("there is no device {}", name.escape_debug()))
    }

    fn retire(&mut self, life: &Arc<Life>) {
        life.order(Order::Stop);
        self.removed.push(Arc::clone(life));
    }

    fn forget_ended(&mut self) {
        self.removed.retain(|life| !matches!(life.phase(), Phase::Ended(_)));
    }
}

pub struct Host {
    flags: Flags,
    settings: Settings,
    /// Those of the daemon itself.
    own_claims: Claims,
    world: Arc<World>,
    saver: Saver,
    /// Never held across a wait.
    roster: Mutex<Roster>,
    /// Keeps reloads in the order in which they read the file.
    reloading: tokio::sync::Mutex<()>,
}

impl Host {
    pub fn new(flags: Flags, plan: &Plan, pollers: Pool) -> anyhow::Result<Self> {
        let (settings, own_claims) = (plan.settings().clone(), Claims::new(plan.settings()));
        Ok(Self {
            world: Arc::new(World::new(Workshop::new(&settings, pollers)?, own_claims.clone())),
            saver: Saver::new(&settings, &plan.saved),
            roster: Mutex::default(),
            reloading: tokio::sync::Mutex::default(),
            flags,
            settings,
            own_claims,
        })
    }

    /// Returns once each device has had its first attempt, or is a straggler.
    pub async fn start(&self, mut plan: Plan) -> anyhow::Result<()> {
        let has_settled = self.settle_moves(&mut plan).await;
        let places = survey(plan.devices(), SURVEY_PATIENCE, Whereabouts::look_up).await;
        let places: Vec<_> = places.into_iter().map(Option::unwrap_or_default).collect();
        // One that was added live fails alone, since no file could be mended for it.
        let configured = plan.devices().zip(&places).filter(|(it, _)| it.origin != Origin::Live);
        self.own_claims.clone().check(configured)?;
        self.saver.start();

        let (devices, declared): (Vec<_>, Vec<_>) = plan.devices.into_iter().unzip();
        let lives = self.begin_lives(devices.into_iter().zip(places).collect());
        let entries = lives.iter().cloned().zip(declared);
        self.roster()?.enter(entries.map(|(life, declared)| Entry { life, declared }));
        if has_settled {
            self.save(&*self.roster()?);
        }
        gather(lives.into_iter().map(Life::first_outcome), STRAGGLER_PATIENCE).await;
        Ok(())
    }

    /// A device from a flag that cannot start is an error. Any other fails alone.
    pub async fn await_flags(&self) -> anyhow::Result<()> {
        let lives = self.lives();
        let from_flags = lives.iter().filter(|life| life.device().origin == Origin::Flag);
        let mut outcomes: JoinSet<_> =
            from_flags.map(|life| Arc::clone(life).first_outcome()).collect();
        while let Some(outcome) = outcomes.join_next().await {
            outcome?.map_err(anyhow::Error::msg)?;
        }
        self.log_warnings(|_| true);
        let uplinks = lives.iter().filter(|life| life.device().kind == Kind::Uplink).count();
        info!("ready; vhost-user devices: {}, uplinks: {uplinks}", lives.len() - uplinks);
        Ok(())
    }

    /// Healthy uplinks are there before any of these devices' sockets.
    fn begin_lives(&self, devices: Vec<(Device, Whereabouts)>) -> Vec<Arc<Life>> {
        let (latch, gate) = watch::channel(());
        let mut uplinks = Vec::new();
        let begin = |(device, whereabouts): (Device, _)| {
            let (is_uplink, is_awaited) =
                (device.kind == Kind::Uplink, device.origin == Origin::Flag);
            let gate = (!is_uplink).then(|| gate.clone());
            let life = Life::begin(&self.world, device, whereabouts, is_awaited, gate);
            uplinks.extend(is_uplink.then(|| Arc::clone(&life).first_outcome()));
            life
        };
        let lives = devices.into_iter().map(begin).collect();
        tokio::spawn(async move {
            gather(uplinks, STRAGGLER_PATIENCE).await;
            drop(latch);
        });
        lives
    }

    fn log_warnings(&self, is_new: impl Fn(&str) -> bool) {
        for (name, warning) in self.warnings().into_iter().filter(|(name, _)| is_new(name)) {
            warn!("{name}: {warning}");
        }
    }

    /// Those that follow from the devices' keys, by name.
    fn warnings(&self) -> BTreeMap<String, String> {
        let devices: Vec<Arc<Device>> = self.lives().iter().map(|life| life.device()).collect();
        let warnings = config::warnings(devices.iter().map(Arc::as_ref));
        warnings.into_iter().map(|(name, warning)| (name.to_owned(), warning)).collect()
    }

    /// Has the state file brought up to date.
    fn save(&self, roster: &Roster) {
        let saved = |Entry { life, declared }: &Entry| {
            let Device { kind, origin, ref keys, .. } = *life.device();
            (origin == Origin::Live || keys != declared || keys.contains_key("moved-from"))
                .then(|| Saved { kind, origin, declared: declared.clone(), keys: keys.clone() })
        };
        self.saver.save(roster.entries.iter().filter_map(saved).collect());
    }

    fn lives(&self) -> Vec<Arc<Life>> {
        self.any_roster().entries.iter().map(|entry| Arc::clone(&entry.life)).collect()
    }

    /// For a change.
    fn roster(&self) -> anyhow::Result<MutexGuard<'_, Roster>> {
        let mut roster = self.any_roster();
        anyhow::ensure!(!roster.is_stopping, "it is stopping");
        roster.forget_ended();
        Ok(roster)
    }

    fn any_roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().expect("nothing panics under this lock")
    }
}
