//! What a configuration may have, but seldom means.

use std::collections::HashMap;

use super::{Device, Spec};

/// Each with the name of its device.
pub fn warnings<'a>(devices: impl Iterator<Item = &'a Device> + Clone) -> Vec<(&'a str, String)> {
    let mut port_counts: HashMap<&str, usize> = HashMap::new();
    for device in devices.clone() {
        let switch = match &device.spec {
            Spec::Blk(_) => continue,
            Spec::Net(net) => &net.port.switch,
            Spec::Uplink(uplink) => &uplink.port.switch,
        };
        *port_counts.entry(switch).or_default() += 1;
    }
    let warn = |device: &'a Device| {
        let Spec::Net(net) = &device.spec else { return None };
        let switch = net.port.switch.as_str();
        let warning =
            format!("shares the switch {switch} and has no mac=, so it can pose as other stations");
        (net.port.macs.is_empty() && port_counts[switch] > 1).then_some((device.name(), warning))
    };
    devices.filter_map(warn).collect()
}
