//! What the operator has said about a port, and what all pollers know of it.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use gangway_packet::MacAddress;
use gangway_poll::Throttle;
use gangway_reassembly::Rules;
use gangway_session::DeviceStatus;
use gangway_switch::Addresses;

use crate::counters::NetCounters;

/// Per second.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub bits: Option<NonZeroU64>,
    /// A large frame counts as the segments that it stands for.
    pub frames: Option<NonZeroU64>,
}

#[derive(Clone)]
pub struct PortOptions {
    pub switch: String,
    /// Makes it an access port, whose frames have no tags and belong to this VLAN.
    pub vlan: Option<u16>,
    /// The only address that the port may send from, and that no other port may.
    pub mac: Option<MacAddress>,
    /// Without `mac`: how many addresses it may learn, and how long they last when silent.
    pub max_macs: usize,
    pub mac_age: Duration,
    pub tx: Rates,
    pub rx: Rates,
}

impl PortOptions {
    pub(crate) fn for_switch(&self, number: usize) -> gangway_switch::Port {
        let learned = Addresses::Learned { most: self.max_macs, age: self.mac_age };
        let addresses = self.mac.map_or(learned, Addresses::Fixed);
        gangway_switch::Port { number, vlan: self.vlan, addresses }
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

pub(crate) struct PortInfo {
    /// The numbers of ports and switches are reused once they are gone.
    pub(crate) number: usize,
    pub(crate) switch: usize,
    pub(crate) in_switch: gangway_switch::Port,
    pub(crate) options: PortOptions,
    pub(crate) tx_limits: Throttle,
    pub(crate) rx_limits: Throttle,
    pub(crate) status: Arc<DeviceStatus>,
    pub(crate) counters: Arc<NetCounters>,
}
