//! Adds, changes and removes ports. It runs off the pollers, and may wait for them.

mod device;
mod port;
mod rarp;
mod switches;
mod tap;
mod uplink;

pub use device::NetDevice;
pub use port::PortControl;
pub use switches::Switches;
pub use uplink::Uplink;
