//! The driver's side of virtio rings, for user space, with a vhost-user transport.
//!
//! The device is not trusted: descriptor state is private, and each value that the device wrote is
//! read once and checked.

mod memory;
mod ring;
mod vhost_user;

pub use memory::{Buffer, SharedMemory};
pub use ring::{Completion, Ring, RingParts};
pub use vhost_user::{Connection, Queue};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("shared memory has no room for {0} more bytes")]
    OutOfMemory(u32),
    #[error("ring size {0} is not from 1 to 32768, or no power of two for a split ring")]
    BadRingSize(u16),
    #[error("the ring has too few free descriptors")]
    RingFull,
    #[error("a chain is empty, or does not fit its indirect table")]
    BadChain,
    #[error("the device lacks the features {0:#x}")]
    MissingFeatures(u64),
    #[error("the device completed chain {0}, which it did not have")]
    UnknownChain(u32),
    #[error("the device claims to have written {written} bytes into {capacity}")]
    Overrun { written: u32, capacity: u64 },
    #[error(transparent)]
    Memory(#[from] vm_memory::GuestMemoryError),
    #[error(transparent)]
    Vhost(#[from] vhost::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
