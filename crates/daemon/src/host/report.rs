//! The devices and their counters, as JSON. None of this waits for a change or for a poller.

use std::time::Duration;

use gangway_blk_backend::{BlkCounters, percentile};
use gangway_net_backend::NetCounters;
use gangway_session::{Condition, DeviceStatus, Trouble};
use serde_json::{Value, json};

use super::life::{Life, Phase};
use super::{Controls, Host};
use crate::config::Kind;
use crate::inspect::silence;

/// An attempt that has taken this long says more than the failure before it.
const LONG_ATTEMPT: Duration = Duration::from_secs(1);

impl Host {
    pub fn list(&self) -> Value {
        let mut roster = self.any_roster();
        roster.forget_ended();
        let devices: Vec<Value> =
            roster.entries.iter().map(|entry| describe(&entry.life)).collect();
        let removed: Vec<Value> = roster.removed.iter().map(|life| describe(life)).collect();
        json!({ "devices": devices, "removed": removed })
    }

    pub fn stats(&self) -> Value {
        let pollers = self.world.workshop.pollers.pollers().iter();
        let pollers = pollers
            .map(|it| json!({ "cpu": it.cpu(), "busy_nanos": it.busy_time().as_nanos() as u64 }));
        let devices: Vec<Value> = self.lives().iter().map(|life| count(life)).collect();
        let tenants = self.world.tenants().report();
        json!({ "devices": devices, "pollers": pollers.collect::<Vec<_>>(), "tenants": tenants })
    }
}

fn state(life: &Life) -> &'static str {
    match life.controls() {
        Some(controls) if controls.is_connected() => "connected",
        Some(_) => "waiting",
        None => "failed",
    }
}

/// What keeps a device from working.
pub(super) fn trouble(life: &Life) -> Option<Trouble> {
    let is_stuck = life.attempt_time().is_some_and(|time| time >= LONG_ATTEMPT);
    Some(match life.phase() {
        Phase::Running(controls) => return controls.trouble(&life.device()),
        Phase::Starting(Some((failure, _))) if !is_stuck => {
            Trouble::new(Condition::Retrying, failure.cause)
        }
        Phase::Starting(_) => Trouble::new(Condition::Starting, silence(&life.device())),
        Phase::Stopping | Phase::Ended(_) => {
            Trouble::new(Condition::Stopping, "it waits for its store or its VMM, in order to stop")
        }
    })
}

/// Why a device does not run.
pub(super) fn failure(life: &Life) -> Option<String> {
    trouble(life).filter(|_| life.controls().is_none()).map(|trouble| trouble.cause)
}

fn condition(trouble: Option<&Trouble>) -> Condition {
    trouble.map_or(Condition::Ok, |trouble| trouble.condition)
}

pub(super) fn describe(life: &Life) -> Value {
    let (device, trouble) = (life.device(), trouble(life));
    let socket = device.endpoint().and_then(|endpoint| std::path::absolute(&endpoint.socket).ok());
    let mut fields = json!({
        "name": device.name(),
        "kind": device.kind,
        "state": state(life),
        "failure": failure(life),
        "origin": device.origin,
        "socket": socket.as_deref().map(|path| path.to_string_lossy()),
        "keys": device.keys,
        "tenant": device.tenant(),
        "condition": condition(trouble.as_ref()),
        "cause": trouble.map(|trouble| trouble.cause),
    });
    if let Some(Controls::Disk(disk)) = life.controls() {
        fields["id"] = disk.id().to_string().into();
    }
    fields
}

fn count(life: &Life) -> Value {
    let device = life.device();
    let blank = || json!(DeviceStatus::new(device.name().to_owned()));
    let [mut fields, counters] = match life.controls() {
        Some(Controls::Disk(disk)) => [json!(disk.status), json!(disk.counters)],
        Some(Controls::Port(port)) => [json!(port.status()), json!(port.counters())],
        None if device.kind == Kind::Blk => [blank(), json!(BlkCounters::default())],
        None => [blank(), json!(NetCounters::default())],
    };
    fields["kind"] = json!(device.kind);
    fields["state"] = state(life).into();
    fields["condition"] = json!(condition(trouble(life).as_ref()));
    fields["tenant"] = device.tenant().into();
    let time = life.controls().map(|controls| controls.status().account.poller_time());
    fields["poller_nanos"] = (time.unwrap_or_default().as_nanos() as u64).into();
    if let Some(Controls::Disk(disk)) = life.controls() {
        let buckets = disk.latencies.buckets();
        for percent in [50, 99] {
            fields[format!("latency_p{percent}_nanos")] = percentile(&buckets, percent).into();
        }
        fields["latency_buckets"] = json!(buckets);
    }
    for (name, count) in counters.as_object().into_iter().flatten() {
        fields[name] = count.clone();
    }
    fields
}
