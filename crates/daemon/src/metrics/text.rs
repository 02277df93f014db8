//! The counters in Prometheus's text format.

use std::fmt::Write;

use serde::Deserialize;
use serde_json::Value;

/// A field of `stats`, and its help. Its metric has the same name, between `gangway_` and `_total`.
const COUNTERS: [(&str, &str); 22] = [
    ("kicks", "Notifications from the guest."),
    ("interrupts", "Notifications to the guest."),
    ("ring_errors", "Queues that were stopped for a malformed ring."),
    ("reads", "Reads that succeeded."),
    ("read_bytes", "Bytes read."),
    ("writes", "Writes that succeeded."),
    ("written_bytes", "Bytes written."),
    ("flushes", "Flushes that succeeded."),
    ("discards", "Discards that succeeded."),
    ("write_zeroes", "Write-zeroes requests that succeeded."),
    ("errors", "Requests that failed or were refused."),
    ("syncs", "Syncs of the store."),
    ("tx_frames", "Frames that the port sent into its switch."),
    ("tx_bytes", "Bytes that the port sent into its switch."),
    ("rx_frames", "Frames that the port got from its switch."),
    ("rx_bytes", "Bytes that the port got from its switch."),
    ("merged_segments", "TCP segments that were merged."),
    ("merged_frames", "Frames that merged segments became."),
    ("merged_in_place", "TCP segments that were merged in the guest's own buffers."),
    ("read_in_place", "Large frames that a TAP put straight into the guest's buffers."),
    ("held_frames", "Frames that waited for further segments."),
    ("rule_frames", "Requests from the guest for coalescing rules."),
];

/// The middle of a metric's name, the field that has its nanoseconds, and its help.
const TIMES: [(&str, &str, &str); 4] = [
    ("request", "request_nanos", "Time that requests spent in the daemon."),
    ("held", "held_nanos", "Time that the first segments of frames waited for further ones."),
    ("throttled", "throttled_nanos", "Time that queues were held by a rate limit."),
    ("device_poller", "poller_nanos", "Time that the pollers worked for the device."),
];
/// The latency histogram's bounds are the powers of two, of nanoseconds, with these exponents.
const LATENCY_BOUNDS: std::ops::RangeInclusive<u32> = 13..=33;

pub(super) fn render(stats: &Value) -> String {
    let all = |list: &str| stats[list].as_array().into_iter().flatten();
    // Names have no control characters, so JSON's escapes are those of a label.
    let labels = |device: &Value| format!("device={},kind={}", device["name"], device["kind"]);
    let each = |value: &dyn Fn(&Value) -> Option<f64>| {
        all("devices").filter_map(|device| Some((labels(device), value(device)?))).collect()
    };
    let seconds = |nanos: &Value| nanos.as_f64().map(|nanos| nanos / 1e9);

    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a string cannot fail.
        let _ = writeln!(text, "# HELP gangway_{name} {help}\n# TYPE gangway_{name} {kind}");
        samples
            .iter()
            .for_each(|(labels, value)| _ = writeln!(text, "gangway_{name}{{{labels}}} {value}"));
    };
    for (state, help) in [
        ("connected", "A VMM is connected, or the interface is there."),
        ("failed", "The device could not start."),
    ] {
        family(state, help, each(&|device| Some((device["state"] == state).into())));
    }
    let conditions = all("devices")
        .map(|device| (format!("{},condition={}", labels(device), device["condition"]), 1.0));
    family("condition", "Whether the device can work, and if not, why.", conditions.collect());
    family(
        "build_info",
        "The running version.",
        vec![(format!("version={}", stats["version"]), 1.0)],
    );
    family("disk_size_bytes", "The size that the guest sees.", each(&|it| it["size"].as_f64()));
    for (field, help) in COUNTERS {
        family(&format!("{field}_total"), help, each(&|device| device[field].as_f64()));
    }
    for (name, field, help) in TIMES {
        family(&format!("{name}_seconds_total"), help, each(&|device| seconds(&device[field])));
    }
    let by_tenant = |value: &dyn Fn(&Value) -> Option<f64>| {
        all("tenants")
            .filter_map(|it| Some((format!("tenant={}", it["name"]), value(it)?)))
            .collect()
    };
    family(
        "tenant_weight",
        "The tenant's claim on a busy poller.",
        by_tenant(&|it| it["weight"].as_f64()),
    );
    let time = by_tenant(&|tenant| seconds(&tenant["poller_nanos"]));
    family("tenant_poller_seconds_total", "Time that the pollers worked for the tenant.", time);
    let drops = all("devices").flat_map(|device| {
        device.as_object().into_iter().flatten().filter_map(move |(field, count)| {
            let (direction, cause) = field.split_once("_dropped_")?;
            Some((
                format!("{},direction=\"{direction}\",cause=\"{cause}\"", labels(device)),
                count.as_f64()?,
            ))
        })
    });
    family("dropped_frames_total", "Frames that were dropped.", drops.collect());
    let pollers = all("pollers")
        .filter_map(|it| Some((format!("cpu=\"{}\"", it["cpu"]), seconds(&it["busy_nanos"])?)));
    family("poller_busy_seconds_total", "Time in which the poller found work.", pollers.collect());

    let name = "gangway_request_latency_seconds";
    let help = "From a request's first sight in the ring to its completion.";
    let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} histogram");
    for disk in all("devices") {
        let Ok(buckets) = Vec::<(u64, u64)>::deserialize(&disk["latency_buckets"]) else {
            continue;
        };
        let up_to =
            |bound| buckets.iter().filter(|&&(end, _)| end <= bound).map(|it| it.1).sum::<u64>();
        let (labels, total) = (labels(disk), up_to(u64::MAX));
        for bound in LATENCY_BOUNDS.map(|bits| 1u64 << bits) {
            let _ = writeln!(
                text,
                "{name}_bucket{{{labels},le=\"{}\"}} {}",
                bound as f64 / 1e9,
                up_to(bound)
            );
        }
        let sum = seconds(&disk["latency_nanos"]).unwrap_or_default();
        let _ = writeln!(text, "{name}_bucket{{{labels},le=\"+Inf\"}} {total}");
        let _ = writeln!(text, "{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {total}");
    }
    text
}
