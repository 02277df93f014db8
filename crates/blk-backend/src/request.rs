//! Reads a chain as a block request (virtio 1.2, section 5.2.6).

use gangway_poll::{Operation, SECTOR_LEN};
use gangway_vring::{Chain, GuestBytes};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use crate::Store;

/// The most bytes in a disk's serial number.
pub const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;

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

pub(crate) enum Action {
    Transfer { operation: Operation, offset: u64 },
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
    /// `write` is the operation that stands for a write.
    #[inline]
    pub(crate) fn parse(
        chain: Chain<'a>,
        store: &Store,
        write: Operation,
    ) -> Result<Self, Unanswerable> {
        let Chain { readable: mut output, writable: mut status, .. } = chain;
        let mut header = [0; 16];
        if output.read(&mut header) < header.len() || status.is_empty() {
            return Err(Unanswerable);
        }
        let header = u128::from_le_bytes(header);
        let (kind, sector) = (header as u32, (header >> 64) as u64);
        let input = status.split_front(status.len() - 1);

        let transfer = |operation, len: usize| {
            let end = sector.checked_add((len / SECTOR_LEN) as u64);
            if len.is_multiple_of(SECTOR_LEN) && end.is_some_and(|end| end <= store.sectors) {
                Action::Transfer { operation, offset: sector * SECTOR_LEN as u64 }
            } else {
                Action::Refuse(Status::IoError)
            }
        };
        let (action, data) = match kind {
            VIRTIO_BLK_T_IN if output.is_empty() => (transfer(Operation::Read, input.len()), input),
            VIRTIO_BLK_T_OUT if input.is_empty() && !store.read_only => {
                (transfer(write, output.len()), output)
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => (Action::Refuse(Status::IoError), input),
            VIRTIO_BLK_T_FLUSH => {
                (Action::Transfer { operation: Operation::Sync, offset: 0 }, output.split_front(0))
            }
            VIRTIO_BLK_T_GET_ID => (Action::Identify, input),
            _ => (Action::Refuse(Status::Unsupported), input),
        };
        Ok(Self { action, data, status })
    }
}
