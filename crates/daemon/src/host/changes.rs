//! The operator's changes to single devices. Each is saved before it is acknowledged.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use gangway_blk_backend::Disk;
use gangway_net_backend::Tap;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::info;

use super::life::Life;
use super::report::failure;
use super::{Controls, Entry, Host, PATIENCE};
use crate::config::{Changes, Device, Keys, Kind, Origin, Spec, UplinkKind};
use crate::inspect::{Inspection, survey};
use crate::threads::off_thread;

impl Host {
    /// If it fails, nothing is added.
    pub async fn add(&self, kind: Kind, keys: Keys) -> anyhow::Result<Value> {
        let device = Device::new(kind, Origin::Live, keys.clone())?;
        let name = device.name().to_owned();
        let inspection = survey([&device], PATIENCE, Inspection::of).await.remove(0);
        let Inspection { whereabouts, obstacle, foreign_header } =
            inspection.unwrap_or_else(|| Inspection::unanswered(&device));
        let life = {
            let mut roster = self.roster()?;
            let is_taken = roster.position(&name).is_ok() || roster.on_trial.contains_key(&name);
            ensure!(!is_taken, "there is a device named {name} already");
            obstacle.or(foreign_header).map_or(Ok(()), Err)?;
            let life = Life::begin(&self.world, device, whereabouts, true, None);
            roster.on_trial.insert(name.clone(), Arc::clone(&life));
            life
        };
        if let Err(error) =
            self.keep(&name, Entry { life: Arc::clone(&life), declared: keys }).await
        {
            if let Ok(mut roster) = self.roster() {
                roster.on_trial.remove(&name);
                roster.entries.retain(|entry| !Arc::ptr_eq(&entry.life, &life));
                roster.retire(&life);
                self.save(&roster);
            }
            // By then its socket is gone.
            let _ = timeout(PATIENCE, life.end()).await;
            return Err(error);
        }
        info!("{name}: added");
        self.log_warnings(|other| other == name);
        Ok(self.describe(&[life]).remove(0))
    }

    /// Waits for a device on trial to start, and then enters it for good.
    async fn keep(&self, name: &str, entry: Entry) -> anyhow::Result<()> {
        let outcome = timeout(PATIENCE, Arc::clone(&entry.life).first_outcome()).await;
        outcome
            .unwrap_or_else(|_| Err(failure(&entry.life).unwrap_or_default()))
            .map_err(anyhow::Error::msg)?;
        {
            let mut roster = self.roster()?;
            roster.on_trial.remove(name);
            ensure!(roster.position(name).is_err(), "the file has a device named {name} by now");
            roster.enter([entry]);
            self.save(&roster);
        }
        self.saver.outcome(PATIENCE).await
    }

    pub async fn remove(&self, name: &str, force: bool, delete_tap: bool) -> anyhow::Result<Value> {
        let life = {
            let mut roster = self.roster()?;
            let position = roster.position(name)?;
            let life = Arc::clone(&roster.entries[position].life);
            let is_connected = life.controls().is_some_and(|controls| controls.is_connected());
            if is_connected && life.device().kind != Kind::Uplink && !force {
                bail!("a VMM is using {name}: unplug it there first, or force this");
            }
            let is_tap =
                matches!(&life.device().spec, Spec::Uplink(it) if it.kind == UplinkKind::Tap);
            ensure!(is_tap || !delete_tap, "{name} is no tap= uplink, so it has no TAP of its own");
            roster.entries.remove(position);
            roster.retire(&life);
            self.save(&roster);
            life
        };
        info!("{name}: removed");
        let (origin, ended) = (life.device().origin, timeout(PATIENCE, Arc::clone(&life).end()));
        let (ended, saved) = tokio::join!(ended, self.await_saving(name, "removed"));
        let ended = ended.map_err(|_| anyhow!("{name} still waits for its store or its VMM"))?;
        if let Some((tap, _)) = life.device().interface().filter(|_| delete_tap) {
            let tap = tap.clone();
            let deleted = off_thread(move || Tap::delete(&tap)).await;
            deleted.with_context(|| format!("{name} is removed, but its TAP is left"))?;
        }
        ended.map_err(anyhow::Error::msg).and(saved)?;
        Ok(json!({ "name": name, "origin": origin }))
    }

    pub async fn set(&self, name: &str, changes: Changes) -> anyhow::Result<Value> {
        let life = {
            let roster = self.roster()?;
            let life = &roster.entries[roster.position(name)?].life;
            let device = life.device().with_changes(changes)?;
            life.claim_for(&device)?;
            life.change(device);
            self.save(&roster);
            Arc::clone(life)
        };
        info!("{name}: changed");
        let description = self.describe(&[life]).remove(0);
        self.await_saving(name, "changed").await.map(|()| description)
    }

    /// A guest that has filled the state file's store must still be limited or removed, so such a
    /// change holds even if it cannot be saved yet.
    async fn await_saving(&self, name: &str, verb: &str) -> anyhow::Result<()> {
        let outcome = self.saver.outcome(PATIENCE).await;
        outcome.with_context(|| {
            format!("{name} is {verb}, but a restart undoes that until it is saved")
        })
    }

    pub async fn resize(
        &self,
        name: &str,
        size: Option<u64>,
        grow: Option<u64>,
    ) -> anyhow::Result<Value> {
        let disk = self.disk(name)?;
        let resized = off_thread(move || disk.resize(size, grow)).await;
        let (size, notified) = resized.with_context(|| format!("cannot resize {name}"))?;
        info!("{name}: now has {size} bytes");
        Ok(json!({ "name": name, "size": size, "notified": notified }))
    }

    pub(super) fn disk(&self, name: &str) -> anyhow::Result<Arc<Disk>> {
        let Ok(Controls::Disk(disk)) = self.controls(name) else {
            bail!("there is no disk {name}")
        };
        Ok(disk)
    }

    pub fn controls(&self, name: &str) -> anyhow::Result<Controls> {
        let roster = self.any_roster();
        let life = &roster.entries[roster.position(name)?].life;
        life.controls().with_context(|| failure(life).unwrap_or_default())
    }
}
