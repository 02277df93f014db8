//! A port that leads to a TAP: an uplink, or the far end of a guest's wire. It outlasts any one TAP.

use std::sync::Arc;

use gangway_session::DeviceStatus;

use super::device::NetDevice;
use super::port::{Kind, PortControl};
use super::switches::Switches;
use super::tap::TapControl;
use crate::forward::Egress;
use crate::options::{Attachment, PortInfo, PortOptions};
use crate::sys::Tap;

pub struct TapPort {
    pub port: PortControl,
}

impl TapPort {
    pub fn uplink(name: String, options: PortOptions, switches: &Switches) -> Self {
        Self::new(DeviceStatus::new(name), options, 0, switches)
    }

    /// The guest pays for its work, and its first queue is on the poller of the guest's first.
    pub fn far_end(guest: &NetDevice, wire: Attachment, switches: &Switches) -> Self {
        let near = guest.control();
        let mut status = DeviceStatus::new(near.status().name.clone());
        status.account = Arc::clone(&near.status().account);
        Self::new(status, PortOptions::far_end(wire), guest.first_forwarder(), switches)
    }

    fn new(status: DeviceStatus, options: PortOptions, first: usize, switches: &Switches) -> Self {
        let start = |port: &Arc<PortInfo>| {
            let forwarders = Arc::clone(&switches.forwarders);
            Kind::Tap(Arc::new(TapControl::new(Arc::clone(port), forwarders, first)))
        };
        let egresses = std::iter::repeat_with(|| Egress::Unplugged);
        Self { port: switches.add_port(status, options, egresses, start) }
    }

    /// Replaces the TAP that it has, if any. It may block.
    pub fn plug(&self, tap: Option<Tap>) {
        self.control().plug(tap);
    }

    /// Whether its TAP still exists, under any name and in any namespace. It may block.
    pub fn has_tap(&self) -> bool {
        self.control().has_tap()
    }

    pub fn remove(&self, switches: &Switches) {
        self.control().stop();
        switches.remove_port(&self.port);
    }

    fn control(&self) -> &TapControl {
        self.port.tap().expect("the port was made for a TAP")
    }
}
