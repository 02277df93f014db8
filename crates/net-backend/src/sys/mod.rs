//! The system calls for TAPs and NICs, behind safe types.

mod bpf;
mod interface;
mod link;
mod nic;
mod tap;
mod tap_queue;
mod xdp_socket;

pub use interface::{SIOCBRADDIF, SIOCDEVPRIVATE, check_interface_name};
pub use link::{Link, Sighting, join_bridge};
pub(crate) use nic::Nic;
pub use nic::XdpError;
pub use tap::{IfMissing, Tap, TapError};
pub(crate) use tap_queue::{has_interface, set_filter};
pub(crate) use xdp_socket::Socket;
