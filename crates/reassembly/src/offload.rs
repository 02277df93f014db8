//! The work on a frame that its sender has left undone, or has vouched for.

use std::num::NonZeroU16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersion {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checksum {
    /// Filled in, but not checked.
    #[default]
    Unverified,
    /// Filled in and checked.
    Valid,
    /// The field at `start + offset` holds the pseudo-header's sum. The bytes from `start` on are
    /// yet to be summed into it.
    Partial { start: u16, offset: u16 },
}

/// Says that a TCP frame stands for several segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gso {
    pub version: IpVersion,
    /// The payload of each segment but the last.
    pub size: NonZeroU16,
    /// A hint at the length of all headers.
    pub header_len: u16,
    /// The frame has CWR set, which belongs on the first segment alone.
    pub ecn: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    pub checksum: Checksum,
    pub gso: Option<Gso>,
}
