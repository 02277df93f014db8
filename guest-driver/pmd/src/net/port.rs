//! The virtio-net driver. It negotiates no offloads, so it need not trust any header.

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MQ,
};

use super::{BATCH, Frame, Link, MAX_FRAME_LEN, check_len};
use crate::memory::{Area, Buffer, CACHE_LINE, SharedMemory};
use crate::transport::{Address, Channel, Device, Wishes, wait};
use crate::{Error, Result};

const RING_SIZE: u16 = 256;
const HEADER_LEN: usize = 12;
/// The header ends the line before. It never changes, so that line stays in both sides' caches.
const FRAME_START: usize = CACHE_LINE;
const PIECES_A_PAIR: usize = 28;
/// In the configuration space.
const MAC: u32 = 0;
const MAX_PAIRS: u32 = 8;

/// One pair of a network device's queues.
pub struct Port {
    rx: Side,
    tx: Side,
    /// The heads and lengths of frames that are still in their buffers, the oldest last.
    arrived: Vec<(u16, usize)>,
    mac: Option<[u8; 6]>,
}

struct Side {
    channel: Channel,
    /// By head.
    buffers: Vec<Area>,
}

impl Side {
    fn new(channel: Channel, memory: &SharedMemory) -> Result<Self> {
        let buffers =
            (0..channel.ring.parts().size).map(|_| memory.take(FRAME_START + MAX_FRAME_LEN));
        Ok(Self { buffers: buffers.collect::<Result<_>>()?, channel })
    }

    #[inline]
    fn next_buffer(&self) -> Option<&Area> {
        self.channel.ring.next_head().map(|head| &self.buffers[usize::from(head)])
    }
}

/// A header and `len` bytes of frame.
#[inline]
fn packet(area: &Area, len: usize) -> Buffer {
    let address = area.buffer().address + (FRAME_START - HEADER_LEN) as u64;
    Buffer { address, len: (HEADER_LEN + len) as u32 }
}

impl Port {
    /// Opens a device with so many queue pairs. It spreads flows over them, so serve them all.
    pub fn open(address: &Address, pairs: u16) -> Result<Vec<Self>> {
        Self::start(Device::open(address, &Self::wishes(pairs))?, pairs)
    }

    pub(crate) fn wishes(pairs: u16) -> Wishes {
        Wishes {
            kind: VIRTIO_ID_NET,
            required: if pairs > 1 { 1 << VIRTIO_NET_F_MQ | 1 << VIRTIO_NET_F_CTRL_VQ } else { 0 },
            optional: 1 << VIRTIO_NET_F_MAC,
            queue_sets: pairs,
            pieces_a_set: PIECES_A_PAIR,
        }
    }

    pub(crate) fn start(mut device: Device, pairs: u16) -> Result<Vec<Self>> {
        let mut mac = device.has(VIRTIO_NET_F_MAC).then_some([0; 6]);
        for (offset, byte) in (MAC..).zip(mac.iter_mut().flatten()) {
            [*byte] = device.config(offset)?.unwrap_or_default();
        }
        // Over vhost-user there is no configuration, and no control queue is needed.
        let control = match if pairs > 1 { device.config(MAX_PAIRS)? } else { None } {
            Some(most) => match u16::from_le_bytes(most) {
                most if (pairs..0x8000).contains(&most) => Some((2 * most, 2)),
                _ => return Err(Error::TooFewQueues),
            },
            None => None,
        };
        let memory = device.memory.clone();
        let queues = (0..2 * pairs).map(|index| (index, RING_SIZE)).chain(control);
        let mut channels = device.start(queues)?.into_iter();
        let mut ports = Vec::new();
        while let Some(rx) = channels.next() {
            let Some(tx) = channels.next() else {
                enable_pairs(rx, &memory, pairs)?;
                break;
            };
            let (rx, tx) = (Side::new(rx, &memory)?, Side::new(tx, &memory)?);
            ports.push(Self { rx, tx, arrived: Vec::with_capacity(BATCH), mac });
        }
        ports.iter_mut().try_for_each(Self::post_buffers).map(|()| ports)
    }

    /// The address that the VMM gives the device. There is none over vhost-user.
    pub fn mac(&self) -> Option<[u8; 6]> {
        self.mac
    }

    /// Only while nothing has `arrived`, since those buffers count as free.
    #[inline]
    fn post_buffers(&mut self) -> Result<()> {
        while let Some(room) = self.rx.next_buffer().map(|area| packet(area, MAX_FRAME_LEN)) {
            self.rx.channel.ring.add(&[], &[room])?;
        }
        self.rx.channel.notify()
    }

    fn take_batch(&mut self) -> Result<()> {
        if self.rx.channel.ring.free_descriptors() >= self.rx.channel.ring.parts().size.div_ceil(8)
        {
            self.post_buffers()?;
        }
        while self.arrived.len() < BATCH
            && let Some(done) = self.rx.channel.ring.pop()?
        {
            let len = (done.written as usize).checked_sub(HEADER_LEN);
            let len = len.ok_or_else(|| Error::Lie("sent a frame without its header".into()))?;
            self.rx.buffers[usize::from(done.head)].prefetch(FRAME_START);
            self.arrived.push((done.head, len));
        }
        self.arrived.reverse();
        Ok(())
    }
}

impl Link for Port {
    fn mtu(&self) -> usize {
        1500
    }

    #[inline]
    fn can_send(&mut self) -> Result<bool> {
        let ring = &mut self.tx.channel.ring;
        if ring.free_descriptors() == 0 {
            while ring.pop()?.is_some() {}
        }
        Ok(ring.free_descriptors() > 0)
    }

    #[inline]
    fn send(&mut self, frame: &[u8]) -> Result<bool> {
        check_len(frame)?;
        self.can_send()?;
        let Some(area) = self.tx.next_buffer() else { return Ok(false) };
        area.write(FRAME_START, frame);
        let packet = packet(area, frame.len());
        self.tx.channel.ring.add(&[packet], &[]).map(|_| true)
    }

    #[inline]
    fn flush(&mut self) -> Result<()> {
        self.tx.channel.notify()
    }

    #[inline]
    fn receive(&mut self, frame: &mut Frame) -> Result<Option<usize>> {
        if self.arrived.is_empty() {
            self.take_batch().inspect_err(|_| self.arrived.reverse())?;
        }
        Ok(self.arrived.pop().map(|(head, len)| {
            self.rx.buffers[usize::from(head)].read(FRAME_START, &mut frame[..len]);
            len
        }))
    }
}

fn enable_pairs(mut control: Channel, memory: &SharedMemory, pairs: u16) -> Result<()> {
    let ([low, high], mut status) = (pairs.to_le_bytes(), [0xff]);
    let (command, answer) = (memory.take(4)?, memory.take(1)?);
    command.write(0, &[VIRTIO_NET_CTRL_MQ as u8, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET as u8, low, high]);
    answer.write(0, &status);
    control.ring.add(&[command.buffer()], &[answer.buffer()])?;
    control.notify()?;
    wait(|| control.ring.pop())?;
    answer.read(0, &mut status);
    if status == [0] { Ok(()) } else { Err(Error::TooFewQueues) }
}
