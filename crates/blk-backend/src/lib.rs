//! virtio-blk requests and storage.
//!
//! A [`queue`] reads each chain as a [`request`], and makes a [`job`] of it. The job waits for the
//! disk's [`claims`] and [`syncs`] where it must, and a [`cursor`] cuts it into calls on the
//! [`store`].

mod claims;
mod clock;
mod config_space;
mod cursor;
mod device;
mod disk;
mod job;
mod queue;
mod request;
mod slots;
mod store;
mod syncs;
mod waiters;
mod write_cache;

pub use device::BlkDevice;
pub use disk::{BlkOptions, Disk, ResizeError};
pub use request::{SECTOR_LEN, SERIAL_LEN};
pub use store::{Image, ImageError, ImageOptions, Store};

gangway_session::counters! {
    /// Requests that succeeded, by type, those that failed, the syncs of the store, and the time
    /// that requests have spent with it.
    pub struct BlkCounters, tallied by Tally {
        reads, read_bytes, writes, written_bytes, flushes, discards, write_zeroes, errors, syncs,
        request_nanos,
    }
}
