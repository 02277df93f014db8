//! Limits what a tenant could do with the daemon after breaking into it.

mod filter;

use std::io;

pub use filter::sweepers_filter;
use gangway_poll::Pool;
use nix::unistd::{Group, User};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities,
};

use crate::config::{Device, UplinkKind};

/// What the daemon may still have to do.
#[derive(Clone, Copy)]
pub struct Needs {
    changes: bool,
    taps: bool,
    /// So much power that it is kept only for a daemon that starts with such an uplink.
    xdp: bool,
    /// Whoever has granted the daemon this capability wants it used.
    namespaces: bool,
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

    fn capabilities(self) -> CapabilitySet {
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

/// For the main thread, whose helpers make the changes. It also sets no_new_privs.
pub fn enter(pollers: &Pool, needs: Needs) -> anyhow::Result<()> {
    if needs.changes {
        // A name that nobody has makes the C library load all its sources of names, while it can.
        let _ = (User::from_name("gangway:"), Group::from_name("gangway:"));
    }
    pollers.pollers().iter().try_for_each(|poller| poller.run(drop_capabilities))?;
    keep_only(needs.capabilities())?;
    Ok(seccompiler::apply_filter_all_threads(&filter::compile(needs)?)?)
}

/// Capabilities belong to a thread, and pass to those that it starts.
pub fn drop_capabilities() -> io::Result<()> {
    keep_only(CapabilitySet::empty())
}

/// For a library that starts a thread of its own.
pub fn without_capabilities<T: Send + 'static>(action: fn() -> T) -> io::Result<T> {
    let thread =
        std::thread::Builder::new().spawn(move || drop_capabilities().map(|()| action()))?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn keep_only(wanted: CapabilitySet) -> io::Result<()> {
    let held = capabilities(None)?;
    if held.effective.contains(CapabilitySet::SETPCAP) {
        // The kernel refuses the numbers past its last capability.
        (0..u64::BITS)
            .map(|number| CapabilitySet::from_bits_retain(1 << number))
            .filter(|&one| !wanted.contains(one))
            .for_each(|one| _ = remove_capability_from_bounding_set(one));
    }
    let (kept, inheritable) = (held.permitted & wanted, CapabilitySet::empty());
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?)
}
