//! What the operator has said about a port, and what all pollers know of it.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use gangway_packet::MacAddress;
use gangway_poll::Throttle;
use gangway_reassembly::Rules;
use gangway_session::DeviceStatus;
use gangway_switch::{Addresses, IpFilter, Prefix};

use crate::counters::NetCounters;
use crate::location::Location;

/// Per second.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub bits: Option<NonZeroU64>,
    /// A large frame counts as the segments that it stands for.
    pub frames: Option<NonZeroU64>,
}

/// What a port leads to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Attachment {
    Switch(String),
    /// Only this TAP. Inside, that is a switch of two ports.
    Wire(Location),
}

#[derive(Clone)]
pub struct PortOptions {
    pub attachment: Attachment,
    /// It sends and gets nothing.
    pub is_down: bool,
    /// Makes it an access port, whose frames have no tags and belong to this VLAN.
    pub vlan: Option<u16>,
    /// The only addresses that the port may send from, if there are any. The first is its own.
    pub macs: Vec<MacAddress>,
    /// Likewise, for IP.
    pub ips: Vec<Prefix>,
    pub is_isolated: bool,
    /// With no wish, only a port without fixed addresses may send link-local control frames.
    pub link_local: Option<bool>,
    /// Without `macs`: how many addresses it may learn, and how long they last when silent.
    pub max_macs: usize,
    pub mac_age: Duration,
    pub tx: Rates,
    pub rx: Rates,
}

impl PortOptions {
    /// For the TAP at the other end of a wire.
    pub(crate) fn far_end(attachment: Attachment) -> Self {
        Self {
            attachment,
            is_down: false,
            vlan: None,
            macs: Vec::new(),
            ips: Vec::new(),
            is_isolated: false,
            link_local: None,
            max_macs: 0,
            mac_age: Duration::ZERO,
            tx: Rates::default(),
            rx: Rates::default(),
        }
    }

    pub(crate) fn for_switch(&self, number: usize) -> gangway_switch::Port {
        let addresses = match self.macs[..] {
            [] => Addresses::Learned { most: self.max_macs, age: self.mac_age },
            _ => Addresses::Fixed(self.macs[..].into()),
        };
        let is_filtered = !self.ips.is_empty();
        gangway_switch::Port {
            number,
            vlan: self.vlan,
            addresses,
            ip_filter: is_filtered.then(|| Arc::new(IpFilter::new(&self.ips, &self.macs))),
            is_isolated: self.is_isolated,
            is_wired: matches!(self.attachment, Attachment::Wire(_)),
            is_down: self.is_down,
            may_send_link_local: self.link_local.unwrap_or(self.macs.is_empty() && !is_filtered),
        }
    }
}

#[derive(Clone, Copy)]
pub struct GuestOptions {
    pub queue_pairs: u16,
    /// Whether the guest is offered partial checksums and large frames for receiving.
    pub has_receive_offloads: bool,
    /// What each VMM starts with. Its guest may ask for less, and for a hold up to `max_hold`.
    pub rules: Rules,
    pub max_hold: Duration,
    /// The guest runs elsewhere until it starts a queue here.
    pub is_incoming: bool,
}

impl GuestOptions {
    pub(crate) fn limits(&self) -> Rules {
        let longest_hold = self.max_hold.max(self.rules.longest_hold);
        Rules { hold: self.max_hold, longest_hold, ..self.rules }
    }
}

/// A port's place in a switch. Each poller has a copy, since it can change.
#[derive(Clone, PartialEq)]
pub(crate) struct Membership {
    /// It is reused once the switch is gone.
    pub(crate) switch: usize,
    pub(crate) port: gangway_switch::Port,
}

pub(crate) struct PortInfo {
    /// It is reused once the port is gone.
    pub(crate) number: usize,
    pub(crate) tx_limits: Arc<Throttle>,
    pub(crate) rx_limits: Throttle,
    pub(crate) status: Arc<DeviceStatus>,
    pub(crate) counters: Arc<NetCounters>,
}
