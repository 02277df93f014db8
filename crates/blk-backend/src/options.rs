//! How a disk is to be served.

use std::num::NonZeroU64;

use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;

/// The unit of a request's addresses, whatever the disk's block size.
pub const SECTOR_LEN: u64 = 512;
/// The most bytes in a disk's serial number.
pub const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;

/// What becomes of a write for which the store has no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnFull {
    Wait,
    Fail,
}

#[derive(Clone)]
pub struct BlkOptions {
    /// Cut to [`SERIAL_LEN`] bytes.
    pub serial: String,
    pub read_only: bool,
    /// The guest may free the store's space.
    pub discard: bool,
    pub on_full: OnFull,
    /// The sector size that the guest is told of.
    pub block_len: u32,
    pub queues: u16,
    /// The buffers in a request, as advice to the driver. Larger requests are served too.
    pub seg_max: u32,
    /// The bytes in a buffer, likewise.
    pub size_max: Option<u32>,
    /// Requests and bytes a second.
    pub iops: Option<NonZeroU64>,
    pub bandwidth: Option<NonZeroU64>,
}
