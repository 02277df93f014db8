//! The virtio-net driver. It negotiates no offloads, so it need not trust any header.

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MQ,
};

use super::queues::{RING_SIZE, ReceiveQueue, SendQueue, pieces_a_pair};
use super::{Frame, Link, MAX_FRAME_LEN, check_len};
use crate::memory::SharedMemory;
use crate::transport::{Address, Channel, Device, Wishes, wait};
use crate::{Error, Result};

/// Enough for an MTU of 9,000 and more.
const MAX_JUMBO_LEN: usize = 16_000;
/// In the configuration space.
const MAC: u32 = 0;
const MAX_PAIRS: u32 = 8;

/// One pair of a network device's queues.
pub struct Port {
    rx: ReceiveQueue,
    tx: SendQueue,
    mac: Option<[u8; 6]>,
}

impl Port {
    /// Opens a device with so many queue pairs. It spreads flows over them, so serve them all.
    pub fn open(address: &Address, pairs: u16) -> Result<Vec<Self>> {
        let device = Device::open(address, &Self::wishes(pairs, MAX_FRAME_LEN))?;
        Self::start(device, pairs, MAX_FRAME_LEN)
    }

    /// Like [`open`](Self::open), for bursts and jumbo frames. Each queue may go to a thread of its own.
    ///
    /// `max_frame_len` is from [`MAX_FRAME_LEN`] to 16,000. Each pair takes 512 buffers of that
    /// length from shared memory.
    pub fn open_queues(
        address: &Address,
        pairs: u16,
        max_frame_len: usize,
    ) -> Result<Vec<(ReceiveQueue, SendQueue)>> {
        if !(MAX_FRAME_LEN..=MAX_JUMBO_LEN).contains(&max_frame_len) {
            return Err(Error::Invalid("the longest frame must have from 1536 to 16000 bytes"));
        }
        let device = Device::open(address, &Self::wishes(pairs, max_frame_len))?;
        let ports = Self::start(device, pairs, max_frame_len)?;
        Ok(ports.into_iter().map(|port| (port.rx, port.tx)).collect())
    }

    pub(crate) fn wishes(pairs: u16, max_frame_len: usize) -> Wishes {
        Wishes {
            kind: VIRTIO_ID_NET,
            required: if pairs > 1 { 1 << VIRTIO_NET_F_MQ | 1 << VIRTIO_NET_F_CTRL_VQ } else { 0 },
            optional: 1 << VIRTIO_NET_F_MAC,
            queue_sets: pairs,
            pieces_a_set: pieces_a_pair(max_frame_len),
        }
    }

    pub(crate) fn start(mut device: Device, pairs: u16, max_frame_len: usize) -> Result<Vec<Self>> {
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
            let rx = ReceiveQueue::new(rx, &memory, max_frame_len)?;
            ports.push(Self { rx, tx: SendQueue::new(tx, &memory, max_frame_len)?, mac });
        }
        Ok(ports)
    }

    /// The address that the VMM gives the device. There is none over vhost-user.
    pub fn mac(&self) -> Option<[u8; 6]> {
        self.mac
    }
}

impl Link for Port {
    fn mtu(&self) -> usize {
        1500
    }

    #[inline]
    fn can_send(&mut self) -> Result<bool> {
        self.tx.has_room()
    }

    #[inline]
    fn send(&mut self, frame: &[u8]) -> Result<bool> {
        check_len(frame)?;
        self.tx.add([frame])
    }

    #[inline]
    fn flush(&mut self) -> Result<()> {
        self.tx.flush()
    }

    #[inline]
    fn receive(&mut self, frame: &mut Frame) -> Result<Option<usize>> {
        Ok(self.rx.receive()?.next().map(|mut arrival| arrival.read(frame)))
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
