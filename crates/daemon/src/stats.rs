//! The counters as the daemon reports them, and as `gangway stats` prints them.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;

use gangway_blk_backend::BlkCounters;
use gangway_net_backend::NetCounters;
use gangway_session::DeviceStatus;
use serde::Serialize;
use serde_json::Value;

use crate::control::{self, Request};

/// Holds the live counters, so each serialization is up to date.
#[derive(Default, Serialize)]
pub struct Report {
    devices: Vec<DeviceReport>,
}

#[derive(Serialize)]
struct DeviceReport {
    #[serde(flatten)]
    status: Arc<DeviceStatus>,
    #[serde(flatten)]
    counters: Counters,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Counters {
    Blk(Arc<BlkCounters>),
    Net(Arc<NetCounters>),
}

impl Report {
    pub fn add(&mut self, status: &Arc<DeviceStatus>, counters: Counters) {
        self.devices.push(DeviceReport { status: Arc::clone(status), counters });
        self.devices.sort_by_key(|device| device.status.kind);
    }
}

const COMMON_COLUMNS: [&str; 5] = ["name", "kind", "connected", "kicks", "interrupts"];
const BLK_COLUMNS: [&str; 6] =
    ["reads", "read_bytes", "writes", "written_bytes", "flushes", "errors"];
const NET_COLUMNS: [&str; 6] =
    ["tx_frames", "tx_bytes", "rx_frames", "rx_bytes", "merged_segments", "dropped"];

pub fn show(control: &Path, json: bool) -> anyhow::Result<()> {
    let report = control::ask(control, &Request::Stats)?;
    let text = if json {
        format!("{report:#}\n")
    } else {
        let devices = report["devices"].as_array().into_iter().flatten();
        let (disks, ports): (Vec<_>, Vec<_>) = devices.partition(|device| device["kind"] == "blk");
        let tables = [(disks, BLK_COLUMNS), (ports, NET_COLUMNS)];
        let filled = tables.iter().filter(|(devices, _)| !devices.is_empty());
        filled.map(|(devices, columns)| table(devices, columns)).collect::<Vec<_>>().join("\n")
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn table(devices: &[&Value], own_columns: &[&str]) -> String {
    let mut lines = vec![String::new(); devices.len() + 1];
    for column in COMMON_COLUMNS.iter().chain(own_columns) {
        let cells = devices.iter().map(|device| cell(device, column));
        let cells: Vec<String> = std::iter::once(column.to_uppercase()).chain(cells).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        let is_text =
            devices.iter().any(|device| device[column].is_string() || device[column].is_boolean());
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line +=
                &if is_text { format!("{cell:<width$}  ") } else { format!("{cell:>width$}  ") };
        }
    }
    lines.iter().map(|line| line.trim_end().to_owned() + "\n").collect()
}

fn cell(device: &Value, column: &str) -> String {
    match &device[column] {
        _ if column == "dropped" => {
            let drops = device
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| key.contains("_dropped_"));
            drops.filter_map(|(_, count)| count.as_u64()).sum::<u64>().to_string()
        }
        Value::String(text) => text.clone(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.to_owned(),
        other => other.to_string(),
    }
}
