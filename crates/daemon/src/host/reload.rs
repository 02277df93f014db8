//! Brings the devices into line with the file, and touches only those that differ.

use anyhow::Context;
use serde_json::{Value, json};
use tracing::{error, info, warn};

use super::{Entry, Host};
use crate::check::{check_image, inspect_image};
use crate::config::{Claims, Config, Device, Origin};

impl Host {
    /// Entries that had failed get another try.
    pub fn reload(&self) -> anyhow::Result<Value> {
        let (mut machinery, old) = (self.machinery()?, self.entries().clone());
        let planned =
            self.plan_reload(&old).context("the file is not loaded, and nothing has changed");
        let mut entries = planned.inspect_err(|error| error!("{error:#}"))?;

        let mut outcome =
            json!({ "added": [], "changed": [], "restarted": [], "removed": [], "failed": [] });
        let mut note = |what: &str, name: &str| {
            outcome[what].as_array_mut().into_iter().for_each(|names| names.push(name.into()));
            if what != "failed" {
                info!("{name}: {what}");
            }
        };
        for before in &old {
            let name = before.device.name();
            match find(&entries, name) {
                Some(Entry { controls: Ok(controls), device, .. })
                    if device.keys != before.device.keys =>
                {
                    controls.adjust(device);
                    note("changed", name);
                }
                Some(Entry { controls: Ok(_), .. }) => {}
                after => {
                    machinery.stop(name).unwrap_or_else(|error| error!("{error:#}"));
                    after.is_none().then(|| note("removed", name));
                }
            }
        }
        let waiting = entries.iter().filter(|entry| entry.controls.is_err());
        let started: Vec<String> = waiting.map(|entry| entry.device.name().to_owned()).collect();
        self.start_waiting(&mut machinery, &mut entries)?;
        for name in &started {
            match (find(&entries, name).map(|entry| &entry.controls), find(&old, name)) {
                (Some(Ok(_)), None) => note("added", name),
                (Some(Ok(_)), Some(_)) => note("restarted", name),
                _ => note("failed", name),
            }
        }
        let saved = self.save(&entries);
        self.publish(entries, |name| started.iter().any(|other| other == name));
        info!("reloaded");
        saved.map(|()| outcome)
    }

    /// The entries as they should be. Those that can go on running keep their controls.
    fn plan_reload(&self, old: &[Entry]) -> anyhow::Result<Vec<Entry>> {
        anyhow::ensure!(self.flags.config.is_some(), "the daemon has no --config");
        let Config { settings, mut devices } = self.flags.load()?;
        devices.retain(|device| device.origin == Origin::File);
        // The file takes over a device that was added live, by naming it.
        let is_kept = |entry: &&Entry| {
            entry.device.origin != Origin::File
                && devices.iter().all(|device| device.name() != entry.device.name())
        };
        let mut entries: Vec<Entry> = old.iter().filter(is_kept).cloned().collect();
        let mut claims = Claims::new(&self.settings);
        entries
            .iter()
            .filter(|entry| entry.controls.is_ok())
            .for_each(|entry| _ = claims.add(&entry.device));
        for device in devices {
            claims.add(&device)?;
            entries.push(successor(find(old, device.name()), device)?);
        }
        if settings != self.settings {
            warn!("changes outside [[blk]], [[net]] and [[uplink]] take a restart");
        }
        Ok(entries)
    }
}

fn find<'a>(entries: &'a [Entry], name: &str) -> Option<&'a Entry> {
    entries.iter().find(|entry| entry.device.name() == name)
}

fn successor(before: Option<&Entry>, mut device: Device) -> anyhow::Result<Entry> {
    match before {
        Some(before) if before.declared == device.keys && before.device.kind == device.kind => {
            (device.keys, device.spec) = (before.device.keys.clone(), before.device.spec.clone());
            Ok(Entry { device, ..before.clone() })
        }
        Some(before) if before.device.can_become(&device) => {
            Ok(Entry { controls: before.controls.clone(), ..Entry::waiting(device) })
        }
        // Its own guest may have written any header.
        Some(before) if before.device.keys.get("path") == device.keys.get("path") => {
            Ok(Entry::waiting(device))
        }
        // A mistake must not stop a disk that works.
        Some(Entry { controls: Ok(_), .. }) => {
            check_image(&device).map(|()| Entry::waiting(device))
        }
        // An image that cannot be opened fails alone.
        _ => inspect_image(&device).unwrap_or(Ok(())).map(|()| Entry::waiting(device)),
    }
}
