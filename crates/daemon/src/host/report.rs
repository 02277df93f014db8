//! The devices and their counters, as JSON. None of this waits for a change or for a poller.

use std::sync::atomic::Ordering::Relaxed;

use gangway_blk_backend::BlkCounters;
use gangway_net_backend::NetCounters;
use gangway_session::DeviceStatus;
use serde_json::{Value, json};

use super::{Controls, Entry, Host};
use crate::config::Kind;

impl Host {
    pub fn list(&self) -> Value {
        json!({ "devices": self.entries().iter().map(Entry::describe).collect::<Vec<_>>() })
    }

    pub fn stats(&self) -> Value {
        let pollers = self.pollers.pollers().iter();
        let pollers = pollers
            .map(|it| json!({ "cpu": it.cpu(), "busy_nanos": it.busy_time().as_nanos() as u64 }));
        let devices: Vec<Value> = self.entries().iter().map(Entry::count).collect();
        json!({ "devices": devices, "pollers": pollers.collect::<Vec<_>>() })
    }
}

impl Entry {
    fn state(&self) -> &'static str {
        match &self.controls {
            Ok(controls) if controls.status().connected.load(Relaxed) => "connected",
            Ok(_) => "waiting",
            Err(_) => "failed",
        }
    }

    pub(super) fn describe(&self) -> Value {
        let device = &self.device;
        let socket =
            device.endpoint().and_then(|endpoint| std::path::absolute(&endpoint.socket).ok());
        json!({
            "name": device.name(),
            "kind": device.kind,
            "state": self.state(),
            "failure": self.controls.as_ref().err(),
            "origin": device.origin,
            "socket": socket.as_deref().map(|path| path.to_string_lossy()),
            "keys": device.keys,
        })
    }

    fn count(&self) -> Value {
        let blank = || json!(DeviceStatus::new(self.device.name().to_owned()));
        let [mut fields, counters] = match &self.controls {
            Ok(Controls::Disk(disk)) => [json!(disk.status), json!(disk.counters)],
            Ok(Controls::Port(port)) => [json!(port.status()), json!(port.counters())],
            Err(_) if self.device.kind == Kind::Blk => [blank(), json!(BlkCounters::default())],
            Err(_) => [blank(), json!(NetCounters::default())],
        };
        fields["kind"] = json!(self.device.kind);
        fields["state"] = self.state().into();
        counters
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, count)| fields[name] = count.clone());
        fields
    }
}
