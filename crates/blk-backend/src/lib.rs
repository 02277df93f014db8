//! virtio-blk requests and storage.

mod device;
mod queue;
mod request;
mod store;

pub use device::{BlkDevice, BlkOptions};
pub use request::SERIAL_LEN;
pub use store::{OpenError, Store};

gangway_session::counters! {
    /// Requests that succeeded, by type, and those that failed.
    pub struct BlkCounters, tallied by Tally {
        reads, read_bytes, writes, written_bytes, flushes, errors,
    }
}
