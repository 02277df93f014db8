//! Poll-mode virtio-net and virtio-blk drivers for the user space of a confidential guest.
//!
//! A [`Port`] or a [`Disk`] is one set of queues, for one thread. It takes no interrupt, and makes a
//! system call only to wake a device that has gone to sleep. [`Esp`] and [`SectorCipher`] encrypt what
//! leaves, and a [`Stack`] has TCP and UDP sockets.
//!
//! The device is not trusted. Shared memory is never handed out: each call copies from or to the
//! caller's own buffer, once. Each value that the device wrote is read once and checked.
//!
//! # Where to start
//!
//! | You have | Open it with | And then |
//! |---|---|---|
//! | A disk | [`Disk::open`] | [`Disk::with_cipher`], and `read`, `write` and `flush` |
//! | A program that wants sockets | [`Port::open`] | Wrap the port in [`Esp`], and that in a [`Stack`] |
//! | A program that forwards frames | [`Port::open_queues`] | [`ReceiveQueue::receive`] and [`SendQueue::send`] |
//!
//! The device must be bound to the kernel driver `vfio-shpool`, as docs/guest-library.md describes.
//! This sends every frame back as it came:
//!
//! ```no_run
//! use gangway_pmd::Port;
//!
//! const LONGEST: usize = 9018;
//! let (mut incoming, mut outgoing) = Port::open_queues(&"0000:00:03.0".parse()?, 1, LONGEST)?.remove(0);
//! let mut frames = vec![(vec![0; LONGEST], 0); 32];
//! loop {
//!     let mut count = 0;
//!     for ((room, len), mut arrival) in frames.iter_mut().zip(incoming.receive()?) {
//!         *len = arrival.read(room);
//!         count += 1;
//!     }
//!     // Frames that find no room are dropped here.
//!     outgoing.send(frames[..count].iter().map(|(room, len)| [&room[..*len]]))?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Errors
//!
//! After [`Error::Lie`], the device has broken the virtio protocol. The program's memory is unharmed,
//! but drop all of the device's queues, which resets it.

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
    pub use crate::memory::{Buffer, RingParts, SharedMemory};
    pub use crate::ring::{Completion, Ring};
    pub use crate::transport::vhost_user::{Connection, Queue};
}
