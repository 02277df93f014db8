//! `gangway plug` and `gangway unplug`: all devices of one VM come and go together.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{Daemon, items, pass_warnings_on, print, text};
use crate::config::{self, Device, Keys, Settings, Values, follow_move};
use crate::control::Request;

/// For the daemon to finish the I/O of a VMM that has just ended.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Vm {
    #[command(flatten)]
    daemon: Daemon,
    /// The VM's name, which its devices get as vm=
    #[arg(value_name = "VM")]
    name: String,
}

#[derive(clap::Args)]
pub struct PlugFlags {
    #[command(flatten)]
    vm: Vm,
    /// Its devices, written as in the configuration file
    file: PathBuf,
    /// The guest runs elsewhere, and is about to migrate here
    #[arg(long)]
    incoming: bool,
}

/// Leaves alone what a VMM is using. If a device cannot be added, it removes those that it has added.
pub fn plug(PlugFlags { vm, file, incoming }: &PlugFlags) -> anyhow::Result<()> {
    let config::Config { settings, mut devices } = config::read_file(file)?;
    ensure!(settings == Settings::default(), "{} may have only devices", file.display());
    for device in &mut devices {
        device.keys.insert("vm".into(), Values::one(&vm.name));
        if *incoming && device.endpoint().is_some() {
            device.keys.insert("incoming".into(), Values::one("on"));
        }
    }
    for listed in vm.devices()? {
        let name = text(&listed["name"]);
        let wanted = devices.iter_mut().find(|device| device.name() == name);
        if is_in_use(&listed) || wanted.is_some_and(|device| is_ready_as(&listed, device)) {
            devices.retain(|device| device.name() != name);
        } else {
            vm.remove(name)?;
        }
    }
    // Uplinks first.
    devices.sort_by_key(|device| device.endpoint().is_some());
    for (position, device) in devices.iter().enumerate() {
        match vm.daemon.ask(&Request::Add { kind: device.kind, keys: device.keys.clone() }) {
            Ok(added) => pass_warnings_on(&added),
            Err(error) => {
                // The first error is the one to report.
                devices[..position].iter().for_each(|added| _ = vm.remove(added.name()));
                return Err(device.blame("", format!("{error:#}")));
            }
        }
    }
    devices.iter().try_for_each(|device| print(&format!("{} is added\n", device.name())))
}

/// Removes nothing while a VMM is using any of the devices.
pub fn unplug(vm: &Vm) -> anyhow::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut devices = vm.devices()?;
    while let Some(busy) = devices.iter().find(|device| is_in_use(device)) {
        ensure!(Instant::now() < deadline, "a VMM is still using {}", text(&busy["name"]));
        std::thread::sleep(RETRY_INTERVAL);
        devices = vm.devices()?;
    }
    let remove = |name| vm.remove(name).and_then(|()| print(&format!("{name} is removed\n")));
    // One that fails keeps no other.
    devices.iter().map(|device| remove(text(&device["name"]))).fold(Ok(()), Result::and)
}

impl Vm {
    /// As `list` gives them.
    fn devices(&self) -> anyhow::Result<Vec<Value>> {
        let list = self.daemon.ask(&Request::List { name: None })?;
        Ok(items(&list, "devices").filter(|it| it["keys"]["vm"] == *self.name).cloned().collect())
    }

    fn remove(&self, name: &str) -> anyhow::Result<()> {
        let request = Request::Remove { name: name.to_owned(), force: false, delete_tap: false };
        self.daemon.ask(&request).map(drop).with_context(|| format!("cannot remove {name}"))
    }
}

fn is_in_use(listed: &Value) -> bool {
    listed["state"] == "connected" && listed["kind"] != "uplink"
}

/// It has `wanted` follow a move. libvirt prepares a domain after it has announced the migration, so `incoming` may be left over.
fn is_ready_as(listed: &Value, wanted: &mut Device) -> bool {
    let mut keys: Keys = serde_json::from_value(listed["keys"].clone()).unwrap_or_default();
    wanted.keys = follow_move(std::mem::take(&mut wanted.keys), &keys);
    keys.retain(|key, _| key != "incoming" || wanted.keys.contains_key(key));
    listed["state"] != "failed" && listed["kind"] == json!(wanted.kind) && keys == wanted.keys
}
