//! The network, in layers: a port, ESP over it, a thread for both, and sockets on top.

mod crypto_thread;
mod esp;
mod port;
mod queues;
mod stack;

pub use crypto_thread::CryptoThread;
pub use esp::{Association, Esp};
pub use port::Port;
pub use queues::{Arrival, Burst, ReceiveQueue, SendQueue};
pub use stack::{Host, Stack, Tcp, Udp};

use crate::{Error, Result};

/// Enough for an MTU of 1500, with tags.
pub const MAX_FRAME_LEN: usize = 1536;
const ETHERNET_HEADER_LEN: usize = 14;
/// Frames at a stroke, so that no flood keeps a call from returning.
const BATCH: usize = 32;

/// Room for one Ethernet frame, in private memory.
pub type Frame = [u8; MAX_FRAME_LEN];

/// Carries Ethernet frames. No method waits.
pub trait Link {
    /// The longest IP packet that it carries.
    fn mtu(&self) -> usize;

    /// Whether [`send`](Self::send) would find room.
    fn can_send(&mut self) -> Result<bool>;

    /// Queues a copy of `frame` for the next [`flush`](Self::flush). Returns false if there is no room.
    fn send(&mut self, frame: &[u8]) -> Result<bool>;

    /// Lets the queued frames go.
    fn flush(&mut self) -> Result<()>;

    /// Copies the next frame into `frame`, and returns its length.
    fn receive(&mut self, frame: &mut Frame) -> Result<Option<usize>>;
}

#[inline]
fn check_len(frame: &[u8]) -> Result<()> {
    match frame.len() {
        ETHERNET_HEADER_LEN..=MAX_FRAME_LEN => Ok(()),
        _ => Err(Error::Invalid("a frame must have from 14 to 1536 bytes")),
    }
}
