//! virtio-net ports, the switches that join them, and their uplinks.
//!
//! Each poller has one forwarder task, with its own copy of every switch and the receiving sides that
//! live on it. Each transmit queue and each uplink's reader is a task that borrows its poller's
//! forwarder for its turn. A frame for another poller goes through a mailbox.
//!
//! Each layer imports only those below it:
//!
//! ```text
//! control   adds, changes and removes ports
//! ingress   takes frames in, from guests and uplinks
//! forward   one poller's switches, ports and mailboxes
//! egress    hands frames out, to guests and uplinks
//! sys       system calls, and all `unsafe`
//! counters, frame, header, location, options, vlan
//! ```

mod control;
mod counters;
mod egress;
mod forward;
mod frame;
mod header;
mod ingress;
mod location;
mod options;
mod sys;
mod vlan;

pub use control::{NetDevice, NicUplink, PortControl, Switches, TapPort};
pub use counters::NetCounters;
pub use forward::Observer;
pub use gangway_packet::MacAddress;
pub use gangway_reassembly::Rules;
pub use gangway_switch::Prefix;
pub use location::Location;
pub use options::{Attachment, GuestOptions, PortOptions, Rates};
pub use sys::{
    IfMissing, Link, SIOCBRADDIF, SIOCDEVPRIVATE, Sighting, Tap, TapError, XdpError,
    check_interface_name, join_bridge,
};
