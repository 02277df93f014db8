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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GsoKind {
    Tcp(IpVersion),
    /// Each segment is a datagram of its own.
    Udp,
}

/// Says that a frame stands for several segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gso {
    pub kind: GsoKind,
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

/// The offloads that a port may use in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub checksum: bool,
    pub tso4: bool,
    pub tso6: bool,
    pub ecn: bool,
    pub uso: bool,
}

impl Capabilities {
    pub const ALL: Self = Self { checksum: true, tso4: true, tso6: true, ecn: true, uso: true };

    #[inline]
    pub fn covers_kind(self, kind: GsoKind) -> bool {
        self.checksum
            && match kind {
                GsoKind::Tcp(IpVersion::V4) => self.tso4,
                GsoKind::Tcp(IpVersion::V6) => self.tso6,
                GsoKind::Udp => self.uso,
            }
    }

    #[inline]
    pub fn cover(self, offload: &Offload) -> bool {
        (self.checksum || !matches!(offload.checksum, Checksum::Partial { .. }))
            && offload
                .gso
                .as_ref()
                .is_none_or(|gso| self.covers_kind(gso.kind) && (self.ecn || !gso.ecn))
    }
}
