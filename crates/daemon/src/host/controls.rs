//! The operator's hold on a running device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_blk_backend::Disk;
use gangway_net_backend::{PortControl, Switches};
use gangway_session::{Condition, DeviceStatus, Trouble};

use super::link::LinkKeeper;
use crate::config::{Device, Spec};

#[derive(Clone)]
pub enum Controls {
    Disk(Arc<Disk>),
    /// With the keeper of its interface, if it uses one of the host's.
    Port(PortControl, Option<Arc<LinkKeeper>>),
}

impl Controls {
    pub fn status(&self) -> &Arc<DeviceStatus> {
        match self {
            Self::Disk(disk) => &disk.status,
            Self::Port(port, _) => port.status(),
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
            (Self::Port(port, _), Spec::Net(net)) => {
                switches.change_port(port, &net.port);
                port.set_rules(&net.guest);
            }
            (Self::Port(port, _), Spec::Uplink(uplink)) => switches.change_port(port, &uplink.port),
            _ => unreachable!("a device keeps its kind"),
        }
    }

    pub(super) fn link(&self) -> Option<&Arc<LinkKeeper>> {
        match self {
            Self::Port(_, link) => link.as_ref(),
            Self::Disk(_) => None,
        }
    }

    /// Looks after its link, and returns only if that takes a new start.
    pub(super) async fn await_replacement(&self) {
        match self.link() {
            Some(link) => Arc::clone(link).watch().await,
            None => std::future::pending().await,
        }
    }

    /// What keeps it from working. It never waits.
    pub(super) fn trouble(&self, device: &Device) -> Option<Trouble> {
        let own = match self {
            Self::Disk(disk) => disk.trouble(),
            _ if device.port().is_some_and(|port| port.is_down) => {
                Some(Trouble::new(Condition::LinkDown, "it has link=down"))
            }
            Self::Port(_, link) => link.as_ref().and_then(|link| link.trouble()),
        };
        own.or_else(|| self.status().trouble())
    }

    /// What the operator should know, and a later change may mend.
    pub(super) fn warning(&self) -> Option<String> {
        let Self::Disk(disk) = self else { return None };
        let tail = Some(disk.unserved_tail()).filter(|&len| len > 0)?;
        let advice = "grow the image to a multiple of its block size";
        Some(format!("the last {tail} bytes of its image are not served: {advice}"))
    }
}
