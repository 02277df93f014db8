//! `gangway stats`: the counters since the daemon's start.

use serde_json::Value;

use super::table::{join, table};
use super::{Question, items, text};
use crate::control::Request;

const COMMON_COLUMNS: [&str; 5] = ["name", "kind", "connected", "kicks", "interrupts"];
const BLK_COLUMNS: [&str; 6] =
    ["reads", "read_bytes", "writes", "written_bytes", "flushes", "errors"];
const NET_COLUMNS: [&str; 6] =
    ["tx_frames", "tx_bytes", "rx_frames", "rx_bytes", "merged_segments", "dropped"];

pub fn run(question: &Question) -> anyhow::Result<()> {
    let tables = |report: &Value| {
        join([(true, BLK_COLUMNS), (false, NET_COLUMNS)].map(|(is_disk, own_columns)| {
            let columns = [&COMMON_COLUMNS[..], &own_columns].concat();
            let devices =
                items(report, "devices").filter(|device| (device["kind"] == "blk") == is_disk);
            table(
                &columns,
                3,
                devices.map(|device| columns.iter().map(|column| cell(device, column)).collect()),
            )
        }))
    };
    question.ask(&Request::Stats, tables).map(drop)
}

fn cell(device: &Value, column: &str) -> String {
    match column {
        "name" | "kind" => text(&device[column]).into(),
        "connected" => match text(&device["state"]) {
            "connected" => "yes".into(),
            "failed" => "failed".into(),
            _ => "no".into(),
        },
        _ => count(device, column).to_string(),
    }
}

/// `dropped` stands for all causes together.
pub(super) fn count(device: &Value, field: &str) -> u64 {
    let is_wanted = |name: &str| name == field || field == "dropped" && name.contains("_dropped_");
    let fields = device.as_object().into_iter().flatten().filter(|(name, _)| is_wanted(name));
    fields.filter_map(|(_, count)| count.as_u64()).sum()
}
