//! `gangway stats`: the counters since the daemon's start.

use serde_json::Value;

use super::table::{join, size, table, time};
use super::{Question, items, text, version};
use crate::control::Request;

const COMMON_COLUMNS: [&str; 5] = ["name", "kind", "connected", "kicks", "interrupts"];
const BLK_COLUMNS: &[&str] = &[
    "reads",
    "read_bytes",
    "writes",
    "written_bytes",
    "flushes",
    "errors",
    "throttled",
    "p50",
    "p99",
    "size",
];
const NET_COLUMNS: &[&str] =
    &["tx_frames", "tx_bytes", "rx_frames", "rx_bytes", "merged_segments", "dropped", "throttled"];

pub fn run(question: &Question, name: Option<String>) -> anyhow::Result<()> {
    question.ask(&Request::Stats { name }, render).map(drop)
}

fn render(report: &Value) -> String {
    let [disks, ports] =
        [(true, BLK_COLUMNS), (false, NET_COLUMNS)].map(|(is_disk, own_columns)| {
            let columns = [&COMMON_COLUMNS, own_columns].concat();
            let devices =
                items(report, "devices").filter(|device| (device["kind"] == "blk") == is_disk);
            table(
                &columns,
                3,
                devices.map(|device| columns.iter().map(|column| cell(device, column)).collect()),
            )
        });
    let drops = items(report, "devices").flat_map(|port| {
        let causes = drop_causes(port).filter(|cause| count(port, cause) > 0);
        causes.map(|cause| vec![cell(port, "name"), cause.into(), cell(port, cause)])
    });
    let tenants = items(report, "tenants")
        .map(|it| vec![cell(it, "name"), cell(it, "weight"), time(it["poller_nanos"].as_f64())]);
    join([
        disks,
        ports,
        table(&["port", "cause", "dropped"], 2, drops),
        table(&["tenant", "weight", "poller time"], 1, tenants),
        version(report),
    ])
}

fn cell(device: &Value, column: &str) -> String {
    match column {
        "name" | "kind" => text(&device[column]).into(),
        "connected" => match text(&device["state"]) {
            "connected" => "yes".into(),
            "failed" => "failed".into(),
            _ => "no".into(),
        },
        "size" => size(&device[column]),
        "throttled" => time(device["throttled_nanos"].as_f64().filter(|&nanos| nanos > 0.0)),
        "p50" | "p99" => time(device[format!("latency_{column}_nanos")].as_f64()),
        _ => count(device, column).to_string(),
    }
}

/// The fields that count a port's drops.
pub(super) fn drop_causes(port: &Value) -> impl Iterator<Item = &str> {
    let fields = port.as_object().into_iter().flat_map(|fields| fields.keys());
    fields.map(String::as_str).filter(|name| name.contains("_dropped_"))
}

/// `dropped` stands for all causes together.
pub(super) fn count(device: &Value, field: &str) -> u64 {
    match field {
        "dropped" => drop_causes(device).map(|cause| count(device, cause)).sum(),
        _ => device[field].as_u64().unwrap_or(0),
    }
}
