use std::io;

use crate::RegionLayout;

/// A memory region that the VMM offered and that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    #[error("memory region {0} is empty or wraps around")]
    BadRange(RegionLayout),
    #[error("memory region {0} overlaps another")]
    Overlap(RegionLayout),
    #[error("memory region {0} is not in the table")]
    Unknown(RegionLayout),
    #[error("shared memory ends at byte {end} of a file that has {file_len}")]
    PastEndOfFile { end: u64, file_len: u64 },
    #[error("shared memory is on FUSE, whose server could stall a poller: use a memfd")]
    OnFuse,
    #[error("a log of {len} bytes at offset {offset} is empty, misaligned or beyond 4 GiB")]
    BadLog { offset: u64, len: u64 },
    #[error("more than {0} memory regions")]
    TooManyRegions(usize),
    #[error("more than {0} bytes of guest memory")]
    TooLarge(u64),
    #[error("cannot map shared memory: {0}")]
    Map(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum InflightError {
    #[error("the inflight log is not one of ours: reset the guest, or go back to its back end")]
    Foreign,
    #[error("the inflight log has version {0}, from a later release: go back to that")]
    Version(u64),
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// A ring that breaks the virtio specification or one of our limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RingError {
    #[error("ring size {0} is not from 1 to 32768, or no power of two for a split ring")]
    BadSize(u32),
    #[error("ring base {0:#x} lies outside the ring")]
    BadBase(u32),
    #[error("the ring at {0:#x} is misaligned")]
    Misaligned(u64),
    #[error("the ring at {0:#x} is outside shared memory")]
    RingOutsideMemory(u64),
    #[error("the {len}-byte buffer at {address:#x} is outside shared memory")]
    BufferOutsideMemory { address: u64, len: u32 },
    #[error("the available index jumped from {from} to {to}")]
    AvailableJumped { from: u16, to: u16 },
    #[error("descriptor {index} is past the end of a table of {table_len}")]
    IndexOutOfRange { index: u16, table_len: u32 },
    #[error("a chain loops or has more than {0} descriptors")]
    ChainTooLong(u32),
    #[error("a chain holds 4 GiB or more")]
    ChainTooLarge,
    #[error("a readable descriptor follows a writable one")]
    ReadableAfterWritable,
    #[error("an indirect descriptor is nested, has a successor, or was not negotiated")]
    MisplacedIndirect,
    #[error("an indirect table has a length of {0} bytes")]
    BadIndirectLen(u32),
    #[error("the VMM has cut short the file behind guest memory")]
    MemoryTruncated,
}
