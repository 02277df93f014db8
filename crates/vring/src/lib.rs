//! Guest memory and the device side of virtio rings.
//!
//! The guest can change any of its memory at any moment. So no Rust reference ever points at its
//! plain bytes: each value is copied out once, checked, and then used.

#![allow(unsafe_code)]

mod bytes;
mod descriptor;
mod dirty;
mod error;
mod inflight;
mod layout;
mod lease;
mod mapping;
mod memory;
mod packed;
mod prefetch;
mod queue;
mod region;
mod split;
mod summing;
mod truncation;
mod walk;
mod window;
mod words;

pub use bytes::GuestBytes;
pub use dirty::DirtyLog;
pub use error::{InflightError, MemoryError, RingError};
pub use inflight::{DeviceStamp, InflightLog, Journal, LogShape};
pub use layout::{MAX_RING_SIZE, RingFeatures, RingLayout};
pub use lease::Lease;
pub use mapping::FileId;
pub use memory::{GuestMemory, MAX_REGIONS};
pub use queue::{Queue, Receipt};
pub use region::RegionLayout;
pub use walk::Head;
pub use window::{Chain, Window};
