//! Turns two samples of the counters into tables of rates.

use std::collections::HashMap;
use std::time::Instant;

use gangway_blk_backend::percentile;
use serde::Deserialize;
use serde_json::Value;

use crate::client::stats::{count, drop_causes};
use crate::client::table::{join, scaled, table, time};
use crate::client::{items, text};

const DISK_HEADER: [&str; 12] = [
    "disk", "state", "iops", "read", "write", "lat", "kicks", "irqs", "errors", "held", "p50",
    "p99",
];
const PORT_HEADER: [&str; 11] =
    ["port", "state", "tx pps", "tx", "rx pps", "rx", "seg/f", "kicks", "irqs", "drops", "held"];

pub(super) struct Sample {
    pub(super) time: Instant,
    pub(super) report: Value,
}

/// How one device's, tenant's or poller's counters have grown.
struct Growth<'a> {
    before: &'a Value,
    now: &'a Value,
    seconds: f64,
}

impl Growth<'_> {
    fn of(&self, fields: &[&str]) -> f64 {
        let growth =
            |field: &&str| count(self.now, field).saturating_sub(count(self.before, field));
        fields.iter().map(growth).sum::<u64>() as f64
    }

    fn rate(&self, fields: &[&str], unit: &str) -> String {
        let scale = if unit == "b" { 8.0 } else { 1.0 };
        scaled(scale * self.of(fields) / self.seconds, &["", "k", "M", "G"]) + unit
    }

    /// A count of nanoseconds, as a part of the time between the samples.
    fn percent(&self, field: &str) -> f64 {
        self.of(&[field]) / 1e7 / self.seconds
    }

    fn row(&self, own: impl IntoIterator<Item = String>, faults: &str) -> Vec<String> {
        let state = match text(&self.now["condition"]) {
            "" | "ok" => "state",
            _ if self.now["state"] == "failed" => "state",
            _ => "condition",
        };
        let name = ["name", state].map(|field| text(&self.now[field]).to_owned());
        name.into_iter()
            .chain(own)
            .chain(["kicks", "interrupts", faults].map(|field| self.rate(&[field], "")))
            .chain([format!("{:.0}%", self.percent("throttled_nanos"))])
            .collect()
    }

    fn disk(&self) -> Vec<String> {
        let requests = ["reads", "writes", "flushes", "discards", "write_zeroes"];
        let mean =
            Some(self.of(&["request_nanos"]) / self.of(&requests)).filter(|it| it.is_finite());
        let rates = [(&requests[..], ""), (&["read_bytes"], "B"), (&["written_bytes"], "B")];
        let own =
            rates.map(|(fields, unit)| self.rate(fields, unit)).into_iter().chain([time(mean)]);
        let mut row = self.row(own, "errors");

        let buckets = |disk: &Value| {
            Vec::<(u64, u64)>::deserialize(&disk["latency_buckets"]).unwrap_or_default()
        };
        let before: HashMap<u64, u64> = buckets(self.before).into_iter().collect();
        let grow =
            |(end, count): (u64, u64)| (end, count.saturating_sub(*before.get(&end).unwrap_or(&0)));
        let growth: Vec<_> = buckets(self.now).into_iter().map(grow).collect();
        row.extend([50, 99].map(|percent| time(percentile(&growth, percent).map(|it| it as f64))));
        row
    }

    fn drops(&self) -> Vec<Vec<String>> {
        let causes = drop_causes(self.now).filter(|cause| self.of(&[cause]) > 0.0);
        causes
            .map(|cause| {
                vec![text(&self.now["name"]).into(), cause.into(), self.rate(&[cause], "")]
            })
            .collect()
    }

    fn tenant(&self) -> Vec<String> {
        let share = format!("{:.0}%", self.percent("poller_nanos"));
        vec![text(&self.now["name"]).into(), self.now["weight"].to_string(), share]
    }

    fn port(&self) -> Vec<String> {
        let segments = match self.of(&["rx_frames"]) {
            0.0 => "-".into(),
            frames => format!(
                "{:.1}",
                1.0 + (self.of(&["merged_segments"]) - self.of(&["merged_frames"])) / frames
            ),
        };
        let rates = [("tx_frames", ""), ("tx_bytes", "b"), ("rx_frames", ""), ("rx_bytes", "b")];
        self.row(
            rates.map(|(field, unit)| self.rate(&[field], unit)).into_iter().chain([segments]),
            "dropped",
        )
    }
}

pub(super) fn render(earlier: &Sample, later: &Sample) -> String {
    let seconds = (later.time - earlier.time).as_secs_f64().max(1e-9);
    let growths = |list: &'static str, key: &'static str| {
        let before: HashMap<&Value, &Value> =
            items(&earlier.report, list).map(|it| (&it[key], it)).collect();
        items(&later.report, list).map(move |now| Growth {
            before: before.get(&now[key]).copied().unwrap_or(now),
            now,
            seconds,
        })
    };
    let load = |poller: Growth<'_>| {
        format!("  CPU {}: {:.0}%", poller.now["cpu"], poller.percent("busy_nanos").min(100.0))
    };
    let mut tenants: Vec<_> =
        growths("tenants", "name").filter(|it| it.of(&["poller_nanos"]) > 0.0).collect();
    tenants.sort_by(|a, b| b.percent("poller_nanos").total_cmp(&a.percent("poller_nanos")));
    let (disks, ports): (Vec<_>, Vec<_>) =
        growths("devices", "name").partition(|it| it.now["kind"] == "blk");
    join([
        format!("Poller load{}\n", growths("pollers", "cpu").map(load).collect::<String>()),
        table(&DISK_HEADER, 2, disks.iter().map(Growth::disk)),
        table(&PORT_HEADER, 2, ports.iter().map(Growth::port)),
        table(&["port", "cause", "drops"], 2, ports.iter().flat_map(Growth::drops)),
        table(&["tenant", "weight", "poller"], 1, tenants.iter().map(Growth::tenant)),
    ])
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    #[test]
    fn rows_show_what_has_happened_between_two_samples() {
        let sample = |time, n: u64| Sample {
            time,
            report: json!({
                "pollers": [{ "cpu": 3, "busy_nanos": 500_000_000 * n }],
                "tenants": [{ "name": "idle", "weight": 1, "poller_nanos": 7 }, { "name": "acme", "weight": 2, "poller_nanos": 400_000_000 * n }],
                "devices": [
                    { "name": "db", "kind": "blk", "state": "connected", "reads": 3000 * n, "writes": 1000 * n,
                      "read_bytes": 24_000_000 * n, "request_nanos": 340_000_000 * n, "kicks": 2 * n,
                      "throttled_nanos": 1_500_000_000 * n, "latency_buckets": [[1000, 9000], [150_000_000, 90 * n], [300_000_000, 10 * n]] },
                    { "name": "web", "kind": "net", "state": "waiting", "rx_frames": 100 * n, "rx_bytes": 250_000 * n,
                      "merged_frames": 50 * n, "merged_segments": 500 * n, "rx_dropped_full": 4 * n, "tx_dropped_vlan": 2 * n },
                ],
            }),
        };
        let start = Instant::now();
        let screen = render(&sample(start, 5), &sample(start + Duration::from_secs(2), 6));
        let lines: Vec<String> = screen
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        assert_eq!(lines[0], "Poller load CPU 3: 25%");
        assert_eq!(lines[3], "db connected 2.0k 12MB 0B 85us 1 0 0 75% 150ms 300ms");
        assert_eq!(lines[6], "web waiting 0 0b 50 1.0Mb 5.5 0 0 3 0%");
        assert_eq!(lines[9..11], ["web rx_dropped_full 2", "web tx_dropped_vlan 1"]);
        assert_eq!(lines[13..], ["acme 2 20%"]);
    }
}
