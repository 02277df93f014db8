//! The one parser for Ethernet, VLAN, IP, TCP and UDP headers, with their checksums and offloads.
//!
//! There is no I/O here. Every function takes private bytes that no guest can change, and needs only
//! the start of a frame unless it says otherwise.

pub mod checksum;
pub mod ethernet;
pub mod fields;
mod flow;
mod layout;
mod mac;
mod offload;

pub use flow::{Glance, flow_hash};
pub use layout::{Ip, Layout, Packet};
pub use mac::MacAddress;
pub use offload::{Capabilities, Checksum, Gso, GsoKind, IpVersion, Offload};
