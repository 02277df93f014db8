//! Reads a chain as a block request (virtio 1.2, section 5.2.6).

use std::fmt::{self, Display};
use std::ops::Range;

use gangway_vring::{Chain, GuestBytes};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};

use crate::{Disk, SECTOR_LEN};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Status {
    Ok = VIRTIO_BLK_S_OK as u8,
    IoError = VIRTIO_BLK_S_IOERR as u8,
    Unsupported = VIRTIO_BLK_S_UNSUPP as u8,
}

/// A chain that cannot even be answered with an error.
#[derive(Debug, thiserror::Error)]
#[error("a block request lacks its header or its status byte")]
pub(crate) struct Unanswerable;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Flush,
    Discard,
    Zero { unmap: bool },
}

/// What a request wants of the store. The range is inside the disk.
#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) kind: Kind,
    pub(crate) bytes: Range<u64>,
}

impl Work {
    /// The bytes that go to or from the guest.
    #[inline]
    pub(crate) fn payload_len(&self) -> u64 {
        if matches!(self.kind, Kind::Read | Kind::Write) { self.len() } else { 0 }
    }

    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

impl Display for Work {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.kind {
            Kind::Flush => return write!(out, "flush"),
            Kind::Read => "read",
            Kind::Write => "write",
            Kind::Discard => "discard",
            Kind::Zero { .. } => "zero",
        };
        write!(out, "{verb} {} bytes at {}", self.len(), self.bytes.start)
    }
}

pub(crate) enum Action {
    Work(Work),
    Identify,
    Refuse(Status),
}

pub(crate) struct Request<'a> {
    pub(crate) action: Action,
    pub(crate) data: GuestBytes<'a>,
    pub(crate) status: GuestBytes<'a>,
}

impl<'a> Request<'a> {
    /// The driver may cut the header, the data and the status into buffers as it likes.
    #[inline]
    pub(crate) fn parse(chain: Chain<'a>, disk: &Disk) -> Result<Self, Unanswerable> {
        let Chain { readable: mut output, writable: mut status, .. } = chain;
        let mut header = [0; 16];
        if output.read(&mut header) < header.len() || status.is_empty() {
            return Err(Unanswerable);
        }
        let header = u128::from_le_bytes(header);
        let (kind, sector) = (header as u32, (header >> 64) as u64);
        let mut data = status.split_front(status.len() - 1);

        let action = match kind {
            VIRTIO_BLK_T_IN if output.is_empty() => {
                locate(Kind::Read, sector, data.len() as u64, disk)
            }
            VIRTIO_BLK_T_OUT if data.is_empty() => {
                data = output;
                locate(Kind::Write, sector, data.len() as u64, disk)
            }
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if data.is_empty() => {
                parse_erasure(kind, output, disk)
            }
            VIRTIO_BLK_T_IN
            | VIRTIO_BLK_T_OUT
            | VIRTIO_BLK_T_DISCARD
            | VIRTIO_BLK_T_WRITE_ZEROES => Action::Refuse(Status::IoError),
            VIRTIO_BLK_T_FLUSH => Action::Work(Work { kind: Kind::Flush, bytes: 0..0 }),
            VIRTIO_BLK_T_GET_ID => Action::Identify,
            _ => Action::Refuse(Status::Unsupported),
        };
        Ok(Self { action, data, status })
    }
}

#[inline]
fn locate(kind: Kind, sector: u64, len: u64, disk: &Disk) -> Action {
    let end = sector.checked_add(len / SECTOR_LEN).filter(|&end| end <= disk.sectors());
    let is_allowed = kind == Kind::Read || !disk.options.read_only;
    match end.filter(|_| is_allowed && len.is_multiple_of(SECTOR_LEN)) {
        Some(end) => Action::Work(Work { kind, bytes: sector * SECTOR_LEN..end * SECTOR_LEN }),
        None => Action::Refuse(Status::IoError),
    }
}

/// We allow one range a request.
fn parse_erasure(kind: u32, mut ranges: GuestBytes<'_>, disk: &Disk) -> Action {
    let mut range = [0; 16];
    if ranges.read(&mut range) < range.len() {
        return Action::Refuse(Status::IoError);
    }
    let range = u128::from_le_bytes(range);
    let (sector, sectors, flags) = (range as u64, (range >> 64) as u32, (range >> 96) as u32);
    let may_unmap = disk.options.discard;
    let kind = match (kind, flags) {
        _ if !ranges.is_empty() => return Action::Refuse(Status::Unsupported),
        (VIRTIO_BLK_T_DISCARD, 0) if may_unmap => Kind::Discard,
        (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
            Kind::Zero { unmap: may_unmap && flags != 0 }
        }
        _ => return Action::Refuse(Status::Unsupported),
    };
    locate(kind, sector, u64::from(sectors) * SECTOR_LEN, disk)
}
