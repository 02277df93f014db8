//! Limits what a tenant could do with the daemon after breaking into it.

mod filter;

use std::io;

use gangway_poll::Pool;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities,
};

/// What it takes to add a device for another user: to open its image, to make or reach its socket,
/// and to give that away.
const FOR_ADDING_DEVICES: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::CHOWN);

/// For the main thread. It also sets no_new_privs.
pub fn enter(pollers: &Pool) -> anyhow::Result<()> {
    pollers.pollers().iter().try_for_each(|poller| poller.run(drop_capabilities))?;
    keep_only(FOR_ADDING_DEVICES)?;
    Ok(seccompiler::apply_filter_all_threads(&filter::compile()?)?)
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
