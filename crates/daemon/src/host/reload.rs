//! Brings the devices into line with the file, and touches only those that differ.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, ensure};
use gangway_session::BUSY_PATIENCE;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use tracing::{error, info, warn};

use super::life::{Life, Order};
use super::report::trouble;
use super::{Entry, Host, PATIENCE, Roster, STRAGGLER_PATIENCE};
use crate::config::{Config, Device, Origin, Whereabouts, follow_move};
use crate::inspect::{Inspection, survey};
use crate::threads::{gather, off_thread};

/// The names of the devices, by what has become of them.
#[derive(Default, Serialize)]
struct Outcome {
    added: Vec<String>,
    changed: Vec<String>,
    restarted: Vec<String>,
    removed: Vec<String>,
    failed: Vec<String>,
}

/// What is left to wait for once the orders are given.
#[derive(Default)]
struct Pending {
    /// Each with whether a device of its name was there before.
    starting: Vec<(Arc<Life>, bool)>,
    stopping: Vec<Arc<Life>>,
    outcome: Outcome,
}

/// What becomes of a device that the file has.
enum Step {
    Keep(Entry),
    Start(Whereabouts),
}

impl Host {
    /// Devices that had failed get another try at once.
    pub async fn reload(&self) -> anyhow::Result<Value> {
        let since = Instant::now();
        let ordered =
            self.give_orders().await.context("the file is not loaded, and nothing has changed");
        let Pending { starting, stopping, mut outcome } =
            ordered.inspect_err(|error| error!("{error:#}"))?;

        let starts = starting.iter().map(|(life, _)| Arc::clone(life).outcome_soon(since));
        let (_, stops, saved) = tokio::join!(
            gather(starts.collect::<Vec<_>>(), BUSY_PATIENCE + STRAGGLER_PATIENCE),
            gather(stopping.into_iter().map(Life::end), BUSY_PATIENCE),
            self.saver.outcome(PATIENCE),
        );
        stops.into_iter().flatten().filter_map(Result::err).for_each(|cause| error!("{cause}"));
        let mut new_names = HashSet::new();
        for (life, was_there) in starting {
            let name = life.device().name().to_owned();
            new_names.insert(name.clone());
            match (life.controls(), was_there) {
                (Some(_), false) => note(&mut outcome.added, name, "added"),
                (Some(_), true) => note(&mut outcome.restarted, name, "restarted"),
                (None, _) => outcome.failed.push(name),
            }
        }
        self.log_warnings(|name| new_names.contains(name));
        info!("reloaded");

        let mut answer = json!(outcome);
        let running = self.lives().into_iter().filter(|life| life.controls().is_some());
        let warn =
            |life: Arc<Life>| Some(format!("{}: {}", life.device().name(), trouble(&life)?.cause));
        let warnings: Vec<String> = running.filter_map(warn).collect();
        if !warnings.is_empty() {
            answer["warnings"] = warnings.into();
        }
        saved.map(|()| answer)
    }

    async fn give_orders(&self) -> anyhow::Result<Pending> {
        ensure!(self.flags.config.is_some(), "the daemon has no --config");
        let (_in_order, flags) = (self.reloading.lock().await, self.flags.clone());
        let loaded = timeout(PATIENCE, off_thread(move || flags.load())).await;
        let Config { settings, mut devices } =
            loaded.context("its file system does not answer")??;
        devices.retain(|device| device.origin == Origin::File);

        // Only those that have to start are looked at, so that a hung one holds up no later reload.
        let old = by_name(&*self.roster()?);
        for device in &mut devices {
            let moved = old.get(device.name()).map(|it| it.life.device());
            if let Some(moved) = moved.filter(|it| it.keys.contains_key("moved-from")) {
                *device = device.with_keys(follow_move(device.keys.clone(), &moved.keys));
            }
        }
        let is_fresh = |device: &&Device| {
            old.get(device.name()).is_none_or(|it| !it.life.device().can_become(device))
        };
        let fresh: Vec<&Device> = devices.iter().filter(is_fresh).collect();
        let inspections = survey(fresh.iter().copied(), STRAGGLER_PATIENCE, Inspection::of).await;
        let names = fresh.iter().map(|device| device.name().to_owned());
        let inspections =
            names.zip(inspections).filter_map(|(name, it)| Some((name, it?))).collect();

        let pending = self.apply(&mut *self.roster()?, devices, inspections)?;
        if settings != self.settings {
            warn!("changes outside [[blk]], [[net]] and [[uplink]] take a restart");
        }
        Ok(pending)
    }

    /// Changes nothing if it fails.
    fn apply(
        &self,
        roster: &mut Roster,
        devices: Vec<Device>,
        mut inspections: HashMap<String, Inspection>,
    ) -> anyhow::Result<Pending> {
        let mut old = by_name(roster);
        let mut steps = Vec::new();
        for device in &devices {
            steps.push(step(old.get(device.name()), device, inspections.remove(device.name()))?);
        }
        // The file takes over a device that was added live, by naming it.
        let named: HashSet<&str> = devices.iter().map(Device::name).collect();
        let is_kept = |entry: &&Entry| {
            let device = entry.life.device();
            device.origin == Origin::Flag
                || device.origin == Origin::Live && !named.contains(device.name())
        };
        let mut entries: Vec<Entry> = roster.entries.iter().filter(is_kept).cloned().collect();
        self.refuse_clashes(&entries, &devices, &steps)?;

        let mut pending = Pending::default();
        let stays = |step: &Step| matches!(step, Step::Keep(_));
        let staying: HashSet<&str> = devices
            .iter()
            .zip(&steps)
            .filter(|(_, step)| stays(step))
            .map(|(it, _)| it.name())
            .collect();
        for entry in std::mem::take(&mut roster.entries).iter().filter(|entry| !is_kept(entry)) {
            let name = entry.life.device().name().to_owned();
            if !staying.contains(name.as_str()) {
                roster.retire(&entry.life);
                pending.stopping.push(Arc::clone(&entry.life));
            }
            if !named.contains(name.as_str()) {
                note(&mut pending.outcome.removed, name, "removed");
            }
        }

        let fresh = devices.iter().zip(&steps).filter_map(|(device, step)| match step {
            Step::Start(whereabouts) => Some((device.clone(), whereabouts.clone())),
            Step::Keep(_) => None,
        });
        // Two that change live may swap addresses.
        let changing: Vec<Arc<Life>> = (devices.iter().zip(&steps))
            .filter_map(|(device, step)| match step {
                Step::Keep(entry) if entry.declared != device.keys => Some(Arc::clone(&entry.life)),
                _ => None,
            })
            .collect();
        let mut lives = self.begin_lives(fresh.collect()).into_iter();
        for (device, step) in devices.into_iter().zip(steps) {
            let declared = device.keys.clone();
            let life = match step {
                Step::Keep(entry) => carry_on(entry, device, &mut pending.outcome),
                Step::Start(_) => lives.next().expect("each has got a life"),
            };
            entries.push(Entry { life, declared });
        }
        changing.iter().for_each(|life| life.release_claims());
        // All that can be in the way is a device that is stopping.
        changing.iter().for_each(|life| _ = life.claim_for(&life.device()));
        for Entry { life, .. } in entries.iter().filter(|entry| entry.life.controls().is_none()) {
            life.order(Order::Run);
            pending.starting.push((Arc::clone(life), old.remove(life.device().name()).is_some()));
        }
        roster.enter(entries);
        self.save(roster);
        Ok(pending)
    }

    fn refuse_clashes(
        &self,
        kept: &[Entry],
        devices: &[Device],
        steps: &[Step],
    ) -> anyhow::Result<()> {
        // One that has failed may have done so for a clash.
        let running = kept.iter().map(|entry| &entry.life).filter(|life| life.controls().is_some());
        let running: Vec<_> = running.map(|life| (life.device(), life.whereabouts())).collect();
        let whereabouts = |step: &Step| match step {
            Step::Keep(entry) => entry.life.whereabouts(),
            Step::Start(whereabouts) => whereabouts.clone(),
        };
        let places: Vec<Whereabouts> = steps.iter().map(whereabouts).collect();
        let running = running.iter().map(|(device, place)| (&**device, place));
        self.own_claims.clone().check(running.chain(devices.iter().zip(&places)))
    }
}

fn by_name(roster: &Roster) -> HashMap<String, Entry> {
    let named = |entry: &Entry| (entry.life.device().name().to_owned(), entry.clone());
    roster.entries.iter().map(named).collect()
}

fn note(names: &mut Vec<String>, name: String, what: &str) {
    info!("{name}: {what}");
    names.push(name);
}

/// An error is a mistake in the file.
fn step(
    before: Option<&Entry>,
    device: &Device,
    inspection: Option<Inspection>,
) -> anyhow::Result<Step> {
    let old = before.map(|entry| entry.life.device());
    if let Some(entry) = before.filter(|entry| entry.life.device().can_become(device)) {
        return Ok(Step::Keep(entry.clone()));
    }
    let Inspection { whereabouts, obstacle, foreign_header } =
        inspection.unwrap_or_else(|| Inspection::unanswered(device));
    // A mistake must not stop a device that works. Any other fails alone.
    let works =
        before.is_some_and(|it| it.life.controls().is_some() && trouble(&it.life).is_none());
    // Its own guest may have written any header.
    let is_same_image = old.is_some_and(|old| old.keys.get("path") == device.keys.get("path"));
    let mistake = obstacle.filter(|_| works).or(foreign_header.filter(|_| !is_same_image));
    mistake.map_or(Ok(Step::Start(whereabouts)), Err)
}

/// Live changes hold for as long as the file says what it did before them.
fn carry_on(
    Entry { life, declared }: Entry,
    mut device: Device,
    outcome: &mut Outcome,
) -> Arc<Life> {
    let before = life.device();
    if declared == device.keys {
        device.adopt_keys(&before);
    } else if device.keys != before.keys && life.controls().is_some() {
        note(&mut outcome.changed, device.name().to_owned(), "changed");
    }
    life.change(device);
    life
}
