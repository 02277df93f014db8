//! Poll-mode virtio-net and virtio-blk drivers for the user space of a confidential guest.
//!
//! A [`Port`] or a [`Disk`] is one set of queues, for one thread. It takes no interrupt, and makes a
//! system call only to wake a device that has gone to sleep. [`Esp`] and [`SectorCipher`] encrypt what
//! leaves, and a [`Stack`] has TCP and UDP sockets.
//!
//! The device is not trusted. Shared memory is never handed out: each call copies from or to the
//! caller's own buffer, once. Each value that the device wrote is read once and checked.

mod disk;
mod error;
#[cfg(test)]
mod lies;
mod memory;
mod net;
#[cfg(test)]
mod remains;
mod ring;
mod transport;

pub use disk::{Disk, Finished, Request, SectorCipher};
pub use error::{Error, Result};
pub use net::{
    Arrival, Association, Burst, CryptoThread, Esp, Frame, Host, Link, MAX_FRAME_LEN, Port,
    ReceiveQueue, SendQueue, Stack, Tcp, Udp,
};
pub use transport::Address;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guest-library.md")]
struct Manual;

/// Bare rings, for gangway's own tests. This is no part of the interface, and changes at will.
#[doc(hidden)]
pub mod raw {
    pub use crate::memory::{Buffer, SharedMemory};
    pub use crate::ring::{Completion, Ring, RingParts};
    pub use crate::transport::vhost_user::{Connection, Queue};
}
