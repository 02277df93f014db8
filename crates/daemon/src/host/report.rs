//! The devices and their counters, as JSON. None of this waits for a change or for a poller.

use std::sync::Arc;
use std::time::Duration;

use gangway_blk_backend::{BlkCounters, Operation, Purpose, percentile};
use gangway_net_backend::NetCounters;
use gangway_session::{Condition, DeviceStatus, Trouble};
use serde_json::{Value, json};

use super::life::{Life, Phase};
use super::{Controls, Host};
use crate::config::Kind;
use crate::inspect::silence;

/// An attempt that has taken this long says more than the failure before it.
const LONG_ATTEMPT: Duration = Duration::from_secs(1);

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What a wired port's TAP counts as its own drops, and what that is to the port.
const WIRE_DROPS: [(&str, &str); 4] = [
    ("rx_dropped_offline", "tx_dropped_offline"),
    ("rx_dropped_full", "tx_dropped_full"),
    ("rx_dropped_unfit", "tx_dropped_unfit"),
    ("tx_dropped_malformed", "rx_dropped_malformed"),
];

impl Host {
    /// With a name, only that device.
    pub fn list(&self, name: Option<&str>) -> anyhow::Result<Value> {
        let removed = {
            let mut roster = self.any_roster();
            roster.forget_ended();
            named(roster.removed.clone(), name)
        };
        let lives = self.lives_named(name);
        let lives = if removed.is_empty() { lives? } else { lives.unwrap_or_default() };
        let [devices, removed] = [lives, removed].map(|lives| self.describe(&lives));
        Ok(json!({ "version": VERSION, "devices": devices, "removed": removed }))
    }

    pub fn stats(&self, name: Option<&str>) -> anyhow::Result<Value> {
        let pollers = self.world.workshop.pollers.pollers().iter();
        let pollers: Vec<Value> = pollers
            .map(|it| json!({ "cpu": it.cpu(), "busy_nanos": it.busy_time().as_nanos() as u64 }))
            .collect();
        let devices: Vec<Value> = self.lives_named(name)?.iter().map(|life| count(life)).collect();
        let mut tenants = self.world.tenants().report();
        tenants.retain(|it| name.is_none() || devices[0]["tenant"] == it["name"]);
        Ok(
            json!({ "version": VERSION, "devices": devices, "pollers": pollers, "tenants": tenants }),
        )
    }

    pub(super) fn describe(&self, lives: &[Arc<Life>]) -> Vec<Value> {
        let mut warnings = self.warnings();
        lives.iter().map(|life| describe(life, warnings.remove(life.device().name()))).collect()
    }

    fn lives_named(&self, name: Option<&str>) -> anyhow::Result<Vec<Arc<Life>>> {
        name.map(|name| self.any_roster().position(name)).transpose()?;
        Ok(named(self.lives(), name))
    }
}

fn named(mut lives: Vec<Arc<Life>>, name: Option<&str>) -> Vec<Arc<Life>> {
    lives.retain(|life| name.is_none_or(|name| life.device().name() == name));
    lives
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

fn describe(life: &Life, warning: Option<String>) -> Value {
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
        "warnings": life.warnings().into_iter().chain(warning).collect::<Vec<_>>(),
    });
    if let Some(Controls::Disk(disk)) = life.controls() {
        (fields["id"], fields["size"]) = (disk.id().to_string().into(), disk.size().into());
        let is_copy =
            |it: &Arc<Operation>| it.purpose != Purpose::Pause && it.ensure_running().is_ok();
        if let Some(copy) = disk.operation().filter(is_copy) {
            let (done, left) = copy.progress();
            fields["copy"] =
                json!({ "kind": copy.purpose, "path": copy.path, "done": done, "left": left });
        }
    }
    fields
}

fn count(life: &Life) -> Value {
    let device = life.device();
    let blank = || json!(DeviceStatus::new(device.name().to_owned()));
    let [mut fields, counters] = match life.controls() {
        Some(Controls::Disk(disk)) => [json!(disk.status), json!(disk.counters)],
        Some(Controls::Port(port, _)) => [json!(port.status()), json!(port.counters())],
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
        (fields["latency_buckets"], fields["size"]) = (json!(buckets), disk.size().into());
    }
    if let (Kind::Net, Some(Controls::Port(_, Some(link)))) = (device.kind, life.controls())
        && let Some(tap) = link.tap()
    {
        let counters = json!(tap.port.port.counters());
        WIRE_DROPS.iter().for_each(|(far, near)| fields[near] = counters[far].clone());
    }
    for (name, count) in counters.as_object().into_iter().flatten() {
        fields[name] = count.clone();
    }
    fields
}
