//! The counters in Prometheus's text format.

use std::fmt::Write;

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
    for (field, help) in COUNTERS {
        family(&format!("{field}_total"), help, each(&|device| device[field].as_f64()));
    }
    family(
        "request_seconds_total",
        "Time that requests spent in the daemon.",
        each(&|device| seconds(&device["request_nanos"])),
    );
    family(
        "held_seconds_total",
        "Time that the first segments of frames waited for further ones.",
        each(&|device| seconds(&device["held_nanos"])),
    );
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
    text
}
