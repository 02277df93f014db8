//! virtio-blk requests and storage.
//!
//! A [`queue`] reads each chain as a [`request`], and makes a [`job`] of it. The job waits for the
//! disk's [`claims`] and [`syncs`] where it must, and a [`cursor`] cuts it into calls on the
//! [`store`]. One that finds no room there, or no thread, joins its queue's [`retry`] line.
//!
//! A [`copy`] of a running disk holds its [`traffic`] for a moment, and follows its writes with a [`tracker`].

mod allowance;
mod answer;
mod claims;
mod clock;
mod config_space;
mod copy;
mod counters;
mod cursor;
mod device;
mod disk;
mod guests;
mod handover;
mod health;
mod helpers;
mod job;
mod latency;
mod operation;
mod options;
mod queue;
mod request;
mod retry;
mod slots;
mod store;
mod syncs;
mod tracker;
mod traffic;
mod waiters;
mod write_cache;

pub use copy::{Relocation, Subject, pause, snapshot};
pub use counters::BlkCounters;
use counters::Tally;
pub use device::BlkDevice;
pub use disk::{Disk, ResizeError};
pub use guests::PastGuests;
pub use handover::hand_over_on_request;
pub use latency::{Latencies, percentile};
pub use operation::{Operation, Purpose};
pub use options::{BlkOptions, OnFull, SECTOR_LEN, SERIAL_LEN};
pub use store::{
    BLKGETDISKSEQ, DiskId, Format, Image, ImageError, ImageOptions, LockHolder, Store,
};
