//! What each layer offers the next.

use crate::{Error, Result};

/// Enough for an MTU of 1500, with tags.
pub const MAX_FRAME_LEN: usize = 1536;
pub(super) const ETHERNET_HEADER_LEN: usize = 14;
/// Frames at a stroke, so that no flood keeps a call from returning.
pub(super) const BATCH: usize = 32;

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
pub(super) fn check_len(frame: &[u8]) -> Result<()> {
    match frame.len() {
        ETHERNET_HEADER_LEN..=MAX_FRAME_LEN => Ok(()),
        _ => Err(Error::Invalid("a frame must have from 14 to 1536 bytes")),
    }
}
