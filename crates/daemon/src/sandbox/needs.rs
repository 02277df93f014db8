//! The powers that the devices call for.

use rustix::thread::{CapabilitySet, capabilities};

use crate::config::{Device, UplinkKind};

/// What the daemon may still have to do.
#[derive(Clone, Copy)]
pub struct Needs {
    pub(super) changes: bool,
    pub(super) taps: bool,
    /// So much power that it is kept only for a daemon that starts with such an uplink.
    pub(super) xdp: bool,
    /// Whoever has granted the daemon this capability wants it used.
    pub(super) namespaces: bool,
}

impl Needs {
    /// With `changes`, further devices can come.
    pub fn of<'a>(devices: impl Iterator<Item = &'a Device>, changes: bool) -> Self {
        let namespaces = changes && may_enter_namespaces();
        let mut needs = Self { changes, taps: changes, xdp: false, namespaces };
        for (interface, kind) in devices.filter_map(Device::interface) {
            needs.taps |= kind == UplinkKind::Tap;
            needs.xdp |= kind == UplinkKind::Xdp;
            needs.namespaces |= interface.netns.is_some();
        }
        needs
    }

    pub(super) fn capabilities(self) -> CapabilitySet {
        // To open another user's image, to make or reach its socket, and to give that away.
        let mut set = CapabilitySet::DAC_OVERRIDE | CapabilitySet::CHOWN;
        set.set(CapabilitySet::NET_ADMIN, self.taps || self.xdp);
        set.set(CapabilitySet::NET_RAW | CapabilitySet::BPF | CapabilitySet::IPC_LOCK, self.xdp);
        // The second is for a path under /proc.
        set.set(CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_PTRACE, self.namespaces);
        set
    }
}

fn may_enter_namespaces() -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_ADMIN))
}
