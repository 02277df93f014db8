//! The counters in Prometheus's text format.

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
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

type Labels<'a> = Vec<(&'static str, &'a str)>;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn seconds(nanos: &Value) -> Option<f64> {
    nanos.as_f64().map(|nanos| nanos / 1e9)
}

fn labels_of(device: &Value) -> Labels<'_> {
    vec![("device", text(&device["name"])), ("kind", text(&device["kind"]))]
}

fn metric(labels: Labels<'_>) -> Metric {
    let pair = |(name, value): (&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    Metric::from_label(labels.into_iter().map(pair).collect())
}

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Families {
    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(format!("gangway_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        // The encoder refuses an empty one.
        if !metrics.is_empty() {
            family.set_metric(metrics);
            self.0.push(family);
        }
    }

    /// Adds a counter or a gauge, as the name says.
    fn add_values<'a>(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let sample = |(labels, value)| {
            let (mut metric, mut counter, mut gauge) =
                (metric(labels), Counter::default(), Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        };
        self.add(name, help, kind, values.into_iter().map(sample).collect());
    }
}

fn add_devices(families: &mut Families, devices: &[Value]) {
    let mut add = |name: &str, help, value: &dyn Fn(&Value) -> Option<f64>| {
        families.add_values(
            name,
            help,
            devices.iter().filter_map(|it| Some((labels_of(it), value(it)?))),
        );
    };
    for (state, help) in [
        ("connected", "A VMM is connected, or the interface is there."),
        ("failed", "The device could not start."),
    ] {
        add(state, help, &|device| Some((device["state"] == state).into()));
    }
    add("disk_size_bytes", "The size that the guest sees.", &|disk| disk["size"].as_f64());
    for (field, help) in COUNTERS {
        add(&format!("{field}_total"), help, &|device| device[field].as_f64());
    }
    for (name, field, help) in TIMES {
        add(&format!("{name}_seconds_total"), help, &|device| seconds(&device[field]));
    }

    let conditions = devices
        .iter()
        .map(|it| ([labels_of(it), vec![("condition", text(&it["condition"]))]].concat(), 1.0));
    families.add_values("condition", "Whether the device can work, and if not, why.", conditions);
    let drops = devices.iter().flat_map(|device| {
        device.as_object().into_iter().flatten().filter_map(move |(field, count)| {
            let (direction, cause) = field.split_once("_dropped_")?;
            Some((
                [labels_of(device), vec![("direction", direction), ("cause", cause)]].concat(),
                count.as_f64()?,
            ))
        })
    });
    families.add_values("dropped_frames_total", "Frames that were dropped.", drops);
    let help = "From a request's first sight in the ring to its completion.";
    let latencies = devices.iter().filter_map(latencies).collect();
    families.add("request_latency_seconds", help, MetricType::HISTOGRAM, latencies);
}

fn latencies(disk: &Value) -> Option<Metric> {
    let buckets = Vec::<(u64, u64)>::deserialize(&disk["latency_buckets"]).ok()?;
    let up_to = |bound| buckets.iter().filter(|&&(end, _)| end <= bound).map(|it| it.1).sum();
    let bucket = |bits| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound((1_u64 << bits) as f64 / 1e9);
        bucket.set_cumulative_count(up_to(1_u64 << bits));
        bucket
    };
    let (mut metric, mut histogram) = (metric(labels_of(disk)), Histogram::default());
    histogram.set_bucket(LATENCY_BOUNDS.map(bucket).collect());
    histogram.set_sample_count(up_to(u64::MAX));
    histogram.set_sample_sum(seconds(&disk["latency_nanos"])?);
    metric.set_histogram(histogram);
    Some(metric)
}

pub(super) fn render(stats: &Value) -> String {
    let [devices, tenants, pollers] = ["devices", "tenants", "pollers"]
        .map(|list| stats[list].as_array().map_or(&[][..], Vec::as_slice));
    let mut families = Families::default();
    families.add_values(
        "build_info",
        "The running version.",
        [(vec![("version", text(&stats["version"]))], 1.0)],
    );
    add_devices(&mut families, devices);

    let mut by_tenant = |name, help, value: fn(&Value) -> Option<f64>| {
        let values =
            tenants.iter().filter_map(|it| Some((vec![("tenant", text(&it["name"]))], value(it)?)));
        families.add_values(name, help, values);
    };
    by_tenant("tenant_weight", "The tenant's claim on a busy poller.", |it| it["weight"].as_f64());
    let help = "Time that the pollers worked for the tenant.";
    by_tenant("tenant_poller_seconds_total", help, |it| seconds(&it["poller_nanos"]));

    let cpus: Vec<_> = pollers.iter().map(|it| it["cpu"].to_string()).collect();
    let busy = pollers
        .iter()
        .zip(&cpus)
        .filter_map(|(it, cpu)| Some((vec![("cpu", &**cpu)], seconds(&it["busy_nanos"])?)));
    families.add_values("poller_busy_seconds_total", "Time in which the poller found work.", busy);
    TextEncoder::new().encode_to_string(&families.0).expect("each family has a name and a metric")
}
