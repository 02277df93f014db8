//! The operator's hold on a running device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_blk_backend::Disk;
use gangway_net_backend::{Link, PortControl, Switches};
use gangway_session::{Condition, DeviceStatus, Trouble};

use crate::config::{Device, Spec, UplinkKind, UplinkSpec};

#[derive(Clone)]
pub enum Controls {
    Disk(Arc<Disk>),
    Port(PortControl),
}

impl Controls {
    pub fn status(&self) -> &Arc<DeviceStatus> {
        match self {
            Self::Disk(disk) => &disk.status,
            Self::Port(port) => port.status(),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.status().connected.load(Relaxed)
    }

    /// Takes over the keys that can change live.
    pub(super) fn adjust(&self, device: &Device, switches: &Switches) {
        if let Some(endpoint) = device.endpoint() {
            self.status().interrupt_delay.set(endpoint.interrupt_delay);
        }
        match (self, &device.spec) {
            (Self::Disk(disk), Spec::Blk(blk)) => {
                disk.throttle.set(blk.options.iops, blk.options.bandwidth);
                disk.set_resumes(blk.resumes);
            }
            (Self::Port(port), Spec::Net(net)) => {
                switches.change_port(port, &net.port);
                port.set_rules(&net.guest);
            }
            (Self::Port(port), Spec::Uplink(uplink)) => switches.change_port(port, &uplink.port),
            _ => unreachable!("a device keeps its kind"),
        }
    }

    /// What keeps it from working. It never waits.
    pub(super) fn trouble(&self, device: &Device) -> Option<Trouble> {
        let own = match (self, &device.spec) {
            (Self::Disk(disk), _) => disk.trouble(),
            (_, Spec::Uplink(uplink)) => link_trouble(uplink, self.is_connected()),
            _ => None,
        };
        own.or_else(|| self.status().trouble())
    }
}

fn link_trouble(uplink: &UplinkSpec, is_connected: bool) -> Option<Trouble> {
    let (condition, cause) = match (Link::of(&uplink.interface), uplink.kind) {
        _ if !is_connected => (Condition::LinkGone, "is gone"),
        (Some(Link::Missing), UplinkKind::Xdp) => (Condition::LinkGone, "is gone"),
        (Some(Link::Down), _) => (Condition::LinkDown, "is down"),
        (Some(Link::NoCarrier), UplinkKind::Xdp) => (Condition::LinkDown, "has no carrier"),
        _ => return None,
    };
    Some(Trouble::new(condition, format_args!("the interface {} {cause}", uplink.interface)))
}
