//! Limits what a tenant could do with the daemon after breaking into it.

mod filter;
mod needs;

use std::io;

pub use filter::sweepers_filter;
use gangway_poll::Pool;
pub use needs::Needs;
use nix::unistd::{Group, User};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities,
};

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
