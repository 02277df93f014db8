//! The operator's changes to single devices. Each is saved before it is acknowledged.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use tracing::info;

use super::{Controls, Entry, Host, open_store};
use crate::check::check_image;
use crate::config::{Claims, Device, Keys, Kind, Origin};

impl Host {
    pub fn add(&self, kind: Kind, keys: Keys) -> anyhow::Result<Value> {
        let (mut machinery, mut entries) = (self.machinery()?, self.entries().clone());
        let device = Device::new(kind, Origin::Live, keys)?;
        let (name, mut claims) = (device.name().to_owned(), Claims::new(&self.settings));
        // An entry that clashes has failed for that.
        entries.iter().for_each(|entry| _ = claims.add(&entry.device));
        ensure!(position(&entries, &name).is_err(), "there is a device named {name} already");
        claims.add(&device)?;
        check_image(&device)?;

        let controls = Ok(machinery.start(&device, open_store(&device)?)?);
        let entry = Entry { controls, ..Entry::waiting(device) };
        let description = entry.describe();
        entries.push(entry);
        self.save(&entries).inspect_err(|_| _ = machinery.stop(&name))?;
        info!("{name}: added");
        self.publish(entries, |other| other == name);
        Ok(description)
    }

    pub fn remove(&self, name: &str, force: bool) -> anyhow::Result<Value> {
        let (mut machinery, mut entries) = (self.machinery()?, self.entries().clone());
        let entry = entries.remove(position(&entries, name)?);
        let is_connected =
            entry.controls.as_ref().is_ok_and(|it| it.status().connected.load(Relaxed));
        if is_connected && entry.device.kind != Kind::Uplink && !force {
            bail!("a VMM is using {name}: unplug it there first, or force this");
        }
        self.save(&entries)?;
        self.publish(entries, |_| false);
        info!("{name}: removed");
        machinery.stop(name)?;
        Ok(json!({ "name": name, "origin": entry.device.origin }))
    }

    pub fn set(
        &self,
        name: &str,
        changes: BTreeMap<String, Option<String>>,
    ) -> anyhow::Result<Value> {
        let (_one_at_a_time, mut entries) = (self.machinery()?, self.entries().clone());
        let at = position(&entries, name)?;
        entries[at].device = entries[at].device.with_changes(changes)?;
        self.save(&entries)?;
        entries[at].controls.iter().for_each(|controls| controls.adjust(&entries[at].device));
        let description = entries[at].describe();
        info!("{name}: changed");
        self.publish(entries, |_| false);
        Ok(description)
    }

    pub fn resize(&self, name: &str, size: Option<u64>) -> anyhow::Result<Value> {
        let Ok(Controls::Disk(disk)) = self.controls(name) else {
            bail!("there is no disk {name}")
        };
        let (size, notified) =
            disk.resize(size).with_context(|| format!("cannot resize {name}"))?;
        info!("{name}: now has {size} bytes");
        Ok(json!({ "name": name, "size": size, "notified": notified }))
    }

    pub fn controls(&self, name: &str) -> anyhow::Result<Controls> {
        let entries = self.entries();
        entries[position(&entries, name)?].controls.clone().map_err(anyhow::Error::msg)
    }
}

fn position(entries: &[Entry], name: &str) -> anyhow::Result<usize> {
    let found = entries.iter().position(|entry| entry.device.name() == name);
    found.with_context(|| format!("there is no device {}", name.escape_debug()))
}
