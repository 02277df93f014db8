//! Guest memory and the device side of virtio rings.
//!
//! The guest can change any of its memory at any moment. So no Rust reference ever points at its
//! plain bytes: each value is copied out once, checked, and then used.

#![allow(unsafe_code)]

mod bytes;
mod descriptor;
mod error;
mod layout;
mod lease;
mod mapping;
mod memory;
mod packed;
mod prefetch;
mod queue;
mod split;
mod truncation;
mod walk;
mod window;

pub use bytes::GuestBytes;
pub use error::{MemoryError, RingError};
pub use layout::{RingFeatures, RingLayout};
pub use lease::Lease;
pub use memory::{GuestMemory, MAX_REGIONS, RegionLayout};
pub use queue::Queue;
pub use walk::Head;
pub use window::{Chain, Window};
