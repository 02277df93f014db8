//! virtio-net ports, the switches that join them, and their uplinks.
//!
//! Each poller has one [`shard`] task, with its own copy of every switch and the receiving sides
//! that live on it. Each transmit queue and each uplink's reader is a task that borrows its poller's
//! shard for its turn. On one poller a frame goes from the sender's buffer to the receiver's in one
//! copy. To another, it goes through a [`lane`].

mod fabric;
mod finish;
mod frame;
mod guest;
mod handle;
mod header;
mod ingress;
mod lane;
mod port;
mod shard;
mod uplink;
mod vlan;

pub use fabric::Fabric;
pub use gangway_packet::MacAddress;
pub use gangway_reassembly::Rules;
pub use guest::{GuestOptions, NetDevice};
pub use handle::{Observer, PortHandle};
pub use port::{PortOptions, Rates};
pub use uplink::{TapError, Uplink, XdpError, check_interface_name};

gangway_session::counters! {
    /// `tx` is what a port sends into the switch, and `rx` what it gets from there.
    pub struct NetCounters, tallied by Tally {
        tx_frames, tx_bytes, rx_frames, rx_bytes, merged_segments, merged_frames, rule_frames,
        tx_dropped_malformed, tx_dropped_spoofed, tx_dropped_vlan,
        rx_dropped_full, rx_dropped_unfit, rx_dropped_offline, rx_dropped_rate, rx_dropped_busy,
    }
}

impl Tally {
    #[inline]
    fn count_delivery(&mut self, len: usize) {
        self.rx_frames += 1;
        self.rx_bytes += len as u64;
    }
}
