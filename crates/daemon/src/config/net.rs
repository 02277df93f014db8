//! The keys of a guest's network port, and of an uplink.

use std::path::PathBuf;
use std::time::Duration;

use gangway_net_backend::{
    Attachment, GuestOptions, Location, PortOptions, Rates, Rules, check_interface_name,
};

use super::endpoint::{EndpointSpec, MAX_VIRTQUEUES};
use super::fields::Fields;
use super::values::{bit_rate, count, duration_in, number_in, on_off};

/// Each pair can make the daemon hold 2 MiB, and no VMM's default is more than one.
const DEFAULT_QUEUE_PAIRS: u16 = 32;
/// Each frame may be compared with all of these.
const MAX_MACS: usize = 16;
const MAX_IPS: usize = 64;
const DEFAULT_SWITCH: &str = "default";
const DEFAULT_MAX_MACS: usize = 4096;
/// As IEEE 802.1Q recommends.
const DEFAULT_MAC_AGE: Duration = Duration::from_secs(300);
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct NetSpec {
    pub endpoint: EndpointSpec,
    pub port: PortOptions,
    pub guest: GuestOptions,
}

impl NetSpec {
    pub(super) fn take(fields: &mut Fields) -> Result<Self, String> {
        let endpoint = EndpointSpec::take(fields)?;
        let queue_pairs = fields
            .take_with("queues", number_in(1..=MAX_VIRTQUEUES / 2))?
            .unwrap_or(DEFAULT_QUEUE_PAIRS);
        let (tap, netns) = (fields.take_with("tap", interface_name)?, fields.take("netns")?);
        let wire = match (tap, netns) {
            (None, Some(_)) => return Err("netns= goes with tap=".into()),
            (tap, netns) => tap.map(|name| Location { name, netns }),
        };
        let port = PortOptions {
            macs: fields.take_up_to(MAX_MACS, "mac", str::parse)?,
            ips: fields.take_up_to(MAX_IPS, "ip", str::parse)?,
            link_local: fields.take_with("link-local", on_off)?,
            ..take_port(fields, wire)?
        };
        let has_receive_offloads = fields.take_with("guest-offloads", on_off)?.unwrap_or(true);
        let mut rules = take_rules(fields)?;
        let max_hold =
            fields.take_with("coalesce-max-hold", duration_in(rules.hold..=Rules::MAX_HOLD))?;
        rules.longest_hold = rules.longest_hold.min(max_hold.unwrap_or(Rules::MAX_HOLD));
        let max_hold = max_hold.unwrap_or(rules.hold);
        fields.finish()?;
        let endpoint = endpoint?;
        let guest = GuestOptions {
            queue_pairs,
            has_receive_offloads,
            rules,
            max_hold,
            is_incoming: endpoint.is_incoming,
        };
        Ok(Self { endpoint, port, guest })
    }
}

fn take_rules(fields: &mut Fields) -> Result<Rules, String> {
    let default = Rules::default();
    Ok(Rules {
        enabled: fields.take_with("coalesce", on_off)?.unwrap_or(default.enabled),
        max_segments: fields
            .take_with("coalesce-segments", number_in(Rules::MIN_SEGMENTS..=Rules::MAX_SEGMENTS))?
            .unwrap_or(default.max_segments),
        ..fields
            .take_with("coalesce-hold", duration_in(Duration::ZERO..=Rules::MAX_HOLD))?
            .map_or(default, |hold| default.with_fixed_hold(hold))
    })
}

/// The keys that guests' ports and uplinks share.
fn take_port(fields: &mut Fields, wire: Option<Location>) -> Result<PortOptions, String> {
    if wire.is_some() {
        let keys = ["switch", "isolated", "max-macs", "mac-age"];
        fields.refuse(&keys, "does not go with tap=, since a wired port has no switch")?;
    }
    let switch = fields.take("switch")?.unwrap_or_else(|| DEFAULT_SWITCH.to_owned());
    let is_down = fields.take_with("link", |text| match text {
        "up" | "down" => Ok(text == "down"),
        _ => Err("expected up or down"),
    })?;
    let take_rates = |fields: &mut Fields, [bits, frames]: [&'static str; 2]| {
        let (bits, frames) =
            (fields.take_limit(bits, bit_rate)?, fields.take_limit(frames, count)?);
        Ok::<_, String>(Rates { bits, frames })
    };
    Ok(PortOptions {
        attachment: wire.map_or(Attachment::Switch(switch), Attachment::Wire),
        is_down: is_down.unwrap_or(false),
        vlan: fields.take_with("vlan", number_in(1..=4094))?,
        macs: Vec::new(),
        ips: Vec::new(),
        is_isolated: fields.take_with("isolated", on_off)?.unwrap_or(false),
        link_local: None,
        max_macs: fields.take_with("max-macs", number_in(1..=65536))?.unwrap_or(DEFAULT_MAX_MACS),
        mac_age: fields
            .take_with("mac-age", duration_in(Duration::from_secs(1)..=DAY))?
            .unwrap_or(DEFAULT_MAC_AGE),
        tx: take_rates(fields, ["tx-rate", "tx-pps"])?,
        rx: take_rates(fields, ["rx-rate", "rx-pps"])?,
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UplinkKind {
    Tap,
    Xdp,
}

impl UplinkKind {
    pub fn key(self) -> &'static str {
        match self {
            Self::Tap => "tap",
            Self::Xdp => "xdp",
        }
    }
}

#[derive(Clone)]
pub struct UplinkSpec {
    pub kind: UplinkKind,
    pub interface: Location,
    pub bridge: Option<String>,
    pub name: String,
    pub port: PortOptions,
}

impl UplinkSpec {
    pub(super) fn take(fields: &mut Fields) -> Result<Self, String> {
        let interfaces: [Option<String>; 2] =
            [fields.take_with("tap", interface_name)?, fields.take_with("xdp", interface_name)?];
        let name = fields.take("name")?;
        let netns: Option<PathBuf> = fields.take("netns")?;
        let bridge = fields.take_with("bridge", interface_name)?;
        let port = take_port(fields, None)?;
        fields.finish()?;
        let (kind, interface) = match interfaces {
            [Some(tap), None] => (UplinkKind::Tap, tap),
            [None, Some(_)] if bridge.is_some() => return Err("bridge= goes with tap=".into()),
            [None, Some(nic)] => (UplinkKind::Xdp, nic),
            _ => return Err("give either tap= or xdp=".into()),
        };
        let name = name.unwrap_or_else(|| interface.clone());
        Ok(Self { name, kind, interface: Location { name: interface, netns }, bridge, port })
    }
}

fn interface_name(text: &str) -> Result<String, &'static str> {
    check_interface_name(text).map(|()| text.to_owned())
}
