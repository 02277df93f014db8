//! The devices to start with: those of the configuration, and those that were added live.

use std::collections::HashMap;

use anyhow::Context;

use super::state;
use crate::config::{Config, Device, Keys, Origin, Settings, follow_move};

pub struct Plan {
    settings: Settings,
    /// Each with its live changes, and with its keys as they were before those.
    pub(super) devices: Vec<(Device, Keys)>,
    pub(super) saved: Vec<state::Saved>,
}

impl Plan {
    pub fn new(Config { settings, devices }: Config) -> anyhow::Result<Self> {
        let saved = settings.state_file().as_deref().map_or(Ok(Vec::new()), state::load)?;
        let positions: HashMap<String, usize> =
            devices.iter().enumerate().map(|(at, device)| (device.name().to_owned(), at)).collect();
        let declared: Vec<Keys> = devices.iter().map(|device| device.keys.clone()).collect();
        let mut devices: Vec<_> = devices.into_iter().zip(declared).collect();
        for entry in &saved {
            let device = match Device::new(entry.kind, entry.origin, entry.keys.clone()) {
                Ok(device) => device,
                // The configuration says what it is without those changes.
                Err(_) if entry.origin != Origin::Live => continue,
                Err(mistake) => Err(mistake).with_context(|| {
                    format!("the state file's device {:?} is invalid", entry.declared)
                })?,
            };
            let mut namesake = positions.get(device.name()).map(|&at| &mut devices[at]);
            if let Some((configured, declared)) = &mut namesake {
                *declared = follow_move(std::mem::take(declared), &entry.keys);
                *configured = configured.with_keys(declared.clone());
            }
            match namesake {
                Some((configured, declared)) if *declared == entry.declared => {
                    configured.adopt_keys(&device);
                }
                None if entry.origin == Origin::Live => {
                    devices.push((device, entry.declared.clone()));
                }
                _ => {}
            }
        }
        Ok(Self { settings, devices, saved })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> + Clone {
        self.devices.iter().map(|(device, _)| device)
    }
}
