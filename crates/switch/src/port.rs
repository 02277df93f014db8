//! What a switch knows of a port.

use std::time::Duration;

use gangway_packet::MacAddress;

#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// Unique among the ports of a switch.
    pub number: usize,
    /// Makes it an access port, whose frames have no tags and belong to this VLAN.
    pub vlan: Option<u16>,
    pub addresses: Addresses,
}

/// The addresses that are behind a port.
#[derive(Clone, Copy, Debug)]
pub enum Addresses {
    /// The only address that the port may send from, and that no other port may.
    Fixed(MacAddress),
    /// Up to `most` of those that it sends from, each for `age` after its last frame.
    Learned { most: usize, age: Duration },
}

impl Port {
    #[inline]
    pub fn fixed_address(&self) -> Option<MacAddress> {
        match self.addresses {
            Addresses::Fixed(address) => Some(address),
            Addresses::Learned { .. } => None,
        }
    }
}
