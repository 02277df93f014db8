//! virtio-net ports, the switch that joins them, and its uplinks.
//!
//! A switch lives on one poller with all its ports, so a frame goes from the sender's buffer to the
//! receiver's in one copy. The [`switch`] task owns every receiving side; each transmit queue and
//! each uplink is a task that borrows the switch for its turn.

mod backlog;
mod device;
mod frame;
mod header;
mod mac;
mod port;
mod receive;
mod rx_ring;
mod switch;
mod tap;
mod transmit;
mod uplink;

pub use device::{NetDevice, NetOptions};
pub use mac::MacAddress;
pub use switch::SwitchHandle;
pub use tap::TapError;
pub use uplink::Uplink;

gangway_session::counters! {
    /// `tx` is what a port sends into the switch, and `rx` what it gets from there.
    pub struct NetCounters, tallied by Tally {
        tx_frames, tx_bytes, rx_frames, rx_bytes, merged_segments, merged_frames,
        tx_dropped_malformed, tx_dropped_spoofed,
        rx_dropped_full, rx_dropped_unfit, rx_dropped_offline,
    }
}
