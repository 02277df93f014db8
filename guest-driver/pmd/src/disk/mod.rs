//! The virtio-blk driver.

mod cipher;
mod waiting;

pub use cipher::SectorCipher;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::cipher::SECTOR_LEN;
use crate::memory::{Area, PIECE_LEN, SharedMemory};
use crate::transport::{Address, Channel, Device, Wishes};
use crate::{Error, Result};

const RING_SIZE: u16 = 128;
const DEPTH: usize = 32;
const HEADER_LEN: usize = 16;
/// The header, the data and the status.
const DESCRIPTORS: u16 = 3;

/// Offsets and lengths are in bytes, and are whole sectors.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Request<'a> {
    Read { offset: u64, len: usize },
    Write { offset: u64, data: &'a [u8] },
    Flush,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<'a> {
    pub tag: u64,
    /// A read's data is in private memory. Other requests have none.
    pub outcome: Result<&'a [u8]>,
}

/// Shared memory for one request.
struct Slot {
    /// The header, and then the status.
    control: Area,
    data: Area,
}

struct Pending {
    slot: Slot,
    tag: u64,
    offset: u64,
    read_len: usize,
}

/// One of a disk's queues.
pub struct Disk {
    channel: Channel,
    free: Vec<Slot>,
    /// By head.
    pending: Vec<Option<Pending>>,
    in_flight: usize,
    /// Where the cipher works, and where a read's data is shown.
    private: Box<[u8]>,
    cipher: Option<SectorCipher>,
    capacity: u64,
    is_read_only: bool,
}

impl Disk {
    pub const MAX_REQUEST_LEN: usize = PIECE_LEN;

    /// Opens a device with so many queues.
    pub fn open(address: &Address, queues: u16) -> Result<Vec<Self>> {
        Self::start_queues(Device::open(address, &Self::wishes(queues))?, queues)
    }

    pub(crate) fn wishes(queues: u16) -> Wishes {
        Wishes {
            kind: VIRTIO_ID_BLOCK,
            required: u64::from(queues > 1) << VIRTIO_BLK_F_MQ,
            optional: 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_RO,
            queue_sets: queues,
            pieces_a_set: DEPTH + 2,
        }
    }

    pub(crate) fn start_queues(mut device: Device, queues: u16) -> Result<Vec<Self>> {
        let mut half = |offset| {
            let field = device.config(offset)?.ok_or(Error::Invalid("that is not a disk"))?;
            Ok::<_, Error>(u64::from(u32::from_le_bytes(field)))
        };
        let capacity = (half(0)? | half(4)? << 32).checked_mul(SECTOR_LEN);
        let capacity = capacity.ok_or_else(|| Error::Lie("claims more than 16 EiB".into()))?;
        let is_read_only = device.has(VIRTIO_BLK_F_RO);
        let memory = device.memory.clone();
        let disk = |channel: Channel| {
            let size = channel.ring.parts().size;
            Ok(Self {
                free: slots(&memory, DEPTH.min((size / DESCRIPTORS).into()))?,
                pending: (0..size).map(|_| None).collect(),
                in_flight: 0,
                private: vec![0; Self::MAX_REQUEST_LEN].into(),
                cipher: None,
                channel,
                capacity,
                is_read_only,
            })
        };
        device.start((0..queues).map(|index| (index, RING_SIZE)))?.into_iter().map(disk).collect()
    }

    /// From now on, this queue encrypts all that it writes and decrypts all that it reads. Offsets
    /// count from the cipher's start.
    pub fn with_cipher(self, cipher: SectorCipher) -> Result<Self> {
        match self.in_flight {
            0 => Ok(Self { cipher: Some(cipher), ..self }),
            _ => Err(Error::Invalid("earlier requests must be finished first")),
        }
    }

    /// In bytes, as of the time that it was opened.
    pub fn size(&self) -> u64 {
        let (start, sector_len) = self.layout();
        self.capacity.saturating_sub(start) / sector_len * sector_len
    }

    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// The requests that have been started and not finished.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Where the data starts, and the length of a sector.
    fn layout(&self) -> (u64, u64) {
        self.cipher
            .as_ref()
            .map_or((0, SECTOR_LEN), |cipher| (cipher.start, cipher.sector_len as u64))
    }

    fn check_range(&self, offset: u64, len: usize) -> Result<()> {
        let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= self.size());
        match is_inside && (offset | len as u64).is_multiple_of(self.layout().1) {
            true => Ok(()),
            false => Err(Error::Invalid("a request must be whole sectors within the disk")),
        }
    }

    /// Queues a request for the next [`finish`](Self::finish). Returns false if too many are in flight.
    pub fn start(&mut self, request: Request<'_>, tag: u64) -> Result<bool> {
        let (kind, offset, len) = match request {
            Request::Read { offset, len } => (VIRTIO_BLK_T_IN, offset, len),
            Request::Write { .. } if self.is_read_only => {
                return Err(Error::Invalid("the disk is read-only"));
            }
            Request::Write { offset, data } => (VIRTIO_BLK_T_OUT, offset, data.len()),
            Request::Flush => (VIRTIO_BLK_T_FLUSH, 0, 0),
        };
        self.check_range(offset, len)?;
        if kind != VIRTIO_BLK_T_FLUSH && !(1..=Self::MAX_REQUEST_LEN).contains(&len) {
            return Err(Error::Invalid("a request must have from one sector to 32 KiB"));
        }
        let Some(slot) = self.free.pop() else { return Ok(false) };
        let sector = if len == 0 { 0 } else { (self.layout().0 + offset) / SECTOR_LEN };
        slot.control.write(0, [kind.into(), sector].map(u64::to_le_bytes).as_flattened());
        slot.control.write(HEADER_LEN, &[0xff]);
        let (header, status) = slot.control.buffer().split_at(HEADER_LEN as u32);
        let (ring, buffer) = (&mut self.channel.ring, slot.data.buffer().split_at(len as u32).0);
        let (head, read_len) = match request {
            Request::Read { .. } => (ring.add(&[header], &[buffer, status])?, len),
            Request::Write { mut data, .. } => {
                if let Some(cipher) = &self.cipher {
                    self.private[..len].copy_from_slice(data);
                    cipher.encrypt(offset, &mut self.private[..len]);
                    data = &self.private[..len];
                }
                slot.data.write(0, data);
                (ring.add(&[header, buffer], &[status])?, 0)
            }
            Request::Flush => (ring.add(&[header], &[status])?, 0),
        };
        self.pending[usize::from(head)] = Some(Pending { slot, tag, offset, read_len });
        self.in_flight += 1;
        Ok(true)
    }

    /// Lets the queued requests go, and returns one that the device is done with, in any order.
    pub fn finish(&mut self) -> Result<Option<Finished<'_>>> {
        self.channel.notify()?;
        let Some(done) = self.channel.ring.pop()? else { return Ok(None) };
        let pending = self.pending[usize::from(done.head)].take();
        let Pending { slot, tag, offset, read_len } =
            pending.expect("the ring returns only what it lent");
        let (mut status, data) = ([0], &mut self.private[..read_len]);
        slot.control.read(HEADER_LEN, &mut status);
        let outcome = match status {
            [0] if (done.written as usize) < read_len => Err(Error::Lie("cut a read short".into())),
            [0] => {
                slot.data.read(0, data);
                self.cipher.iter().for_each(|cipher| cipher.decrypt(offset, data));
                Ok(&*data)
            }
            [status] => Err(Error::Failed(status)),
        };
        self.free.push(slot);
        self.in_flight -= 1;
        Ok(Some(Finished { tag, outcome }))
    }
}

fn slots(memory: &SharedMemory, count: usize) -> Result<Vec<Slot>> {
    if count == 0 {
        return Err(Error::Lie("has a queue that no request fits".into()));
    }
    // The small ones first, so that they share a piece.
    let controls: Vec<_> = (0..count).map(|_| memory.take(HEADER_LEN + 1)).collect();
    controls
        .into_iter()
        .map(|control| Ok(Slot { control: control?, data: memory.take(PIECE_LEN)? }))
        .collect()
}
