//! Adds, changes and removes ports. It runs off the pollers, and may wait for them.

mod device;
mod nic;
mod port;
mod rarp;
mod switches;
mod tap;
mod tap_port;

pub use device::NetDevice;
pub use nic::NicUplink;
pub use port::PortControl;
pub use switches::Switches;
pub use tap_port::TapPort;
