//! What a switch knows of a port.

use std::sync::Arc;
use std::time::Duration;

use gangway_packet::MacAddress;

use crate::ip::IpFilter;

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// Unique among the ports of a switch.
    pub number: usize,
    /// Makes it an access port, whose frames have no tags and belong to this VLAN.
    pub vlan: Option<u16>,
    pub addresses: Addresses,
    pub ip_filter: Option<Arc<IpFilter>>,
    /// It reaches only ports that are not.
    pub is_isolated: bool,
    pub may_send_link_local: bool,
    /// It is one end of a wire: the other gets all its frames, and nothing is learned.
    pub is_wired: bool,
    pub is_down: bool,
}

/// The addresses that are behind a port.
#[derive(Clone, Debug, PartialEq)]
pub enum Addresses {
    /// The only addresses that the port may send from, and that no port without them may. One that
    /// several ports have is behind the last of them to use it.
    Fixed(Arc<[MacAddress]>),
    /// Up to `most` of those that it sends from, each for `age` after its last frame.
    Learned { most: usize, age: Duration },
}

impl Port {
    #[inline]
    pub fn fixed_addresses(&self) -> Option<&[MacAddress]> {
        match &self.addresses {
            Addresses::Fixed(addresses) => Some(addresses),
            Addresses::Learned { .. } => None,
        }
    }
}
