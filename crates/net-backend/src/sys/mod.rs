//! The system calls for TAPs and NICs, behind safe types.

mod bpf;
mod interface;
mod nic;
pub(crate) mod tap;
mod xdp_socket;

pub use interface::{Link, check_interface_name};
pub(crate) use nic::Nic;
pub use nic::XdpError;
pub use tap::TapError;
pub(crate) use xdp_socket::Socket;
