//! Ports that negotiate what a Linux guest does, with the daemon's defaults. No guest is booted.

mod between_ports;
mod from_tap;
mod into_tap;
mod sink;
mod stream;

pub use between_ports::{filtered_tcp, filtered_udp, port_to_port, two_pairs};
pub use from_tap::from_tap;
pub use into_tap::into_tap;
pub use stream::MOST_SEGMENTS;
