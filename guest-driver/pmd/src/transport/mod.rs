//! Opens a device, whichever way it is reached.

pub(crate) mod pci;
mod vfio;
pub(crate) mod vhost_user;

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};

use crate::memory::{PIECE_LEN, SharedMemory};
use crate::ring::Ring;
use crate::{Error, Result};

/// How long a call that waits does so. A daemon's restart and a slow disk both fit.
const PATIENCE: Duration =
    if cfg!(test) { Duration::from_millis(5) } else { Duration::from_secs(120) };
/// vhost-user names a queue with one byte, and a port takes two.
const MAX_QUEUE_SETS: u16 = 128;

/// Where a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// Inside a guest, like `0000:00:03.0`. It must be bound to the driver `vfio-shpool`.
    Pci(String),
    /// On the host, a vhost-user socket.
    Socket(PathBuf),
}

/// What does not look like a PCI address is a socket's path.
impl FromStr for Address {
    type Err = Infallible;

    fn from_str(text: &str) -> std::result::Result<Self, Infallible> {
        let shape = text.replace(|letter: char| letter.is_ascii_hexdigit(), "0");
        Ok(match shape.as_str() {
            "0000:00:00.0" => Self::Pci(text.to_lowercase()),
            "00:00.0" => Self::Pci(format!("0000:{}", text.to_lowercase())),
            _ => Self::Socket(text.into()),
        })
    }
}

/// What a driver asks of its device.
pub(crate) struct Wishes {
    /// The virtio device ID.
    pub(crate) kind: u32,
    pub(crate) required: u64,
    pub(crate) optional: u64,
    pub(crate) queue_sets: u16,
    pub(crate) pieces_a_set: usize,
}

impl Wishes {
    fn choose(&self, offered: u64) -> Result<u64> {
        let required = self.required | 1 << VIRTIO_F_VERSION_1;
        // Without EVENT_IDX, one store switches interrupts off for good.
        let optional = self.optional | 1 << VIRTIO_F_IN_ORDER | 1 << VIRTIO_F_ACCESS_PLATFORM;
        match required & !offered {
            0 => Ok(required | offered & (optional | 1 << VIRTIO_F_RING_PACKED)),
            missing => Err(Error::MissingFeatures(missing)),
        }
    }
}

pub(crate) trait Transport: Send + Sync {
    /// Reads a field of the configuration space. Returns false if the device has none.
    fn config(&mut self, offset: u32, field: &mut [u8]) -> Result<bool>;

    /// Makes a ring of at most `size` entries, which gets no interrupts.
    fn add_queue(&mut self, index: u16, size: u16) -> Result<Ring>;

    fn start(&mut self) -> Result<()>;

    fn kick(&self, index: u16) -> Result<()>;
}

/// A device whose features are agreed, and which has no queues yet.
pub(crate) struct Device {
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) memory: SharedMemory,
    pub(crate) features: u64,
}

impl Device {
    pub(crate) fn open(address: &Address, wishes: &Wishes) -> Result<Self> {
        if !(1..=MAX_QUEUE_SETS).contains(&wishes.queue_sets) {
            return Err(Error::Invalid("the number of queues must be from 1 to 128"));
        }
        let len = usize::from(wishes.queue_sets) * wishes.pieces_a_set * PIECE_LEN;
        match address {
            Address::Socket(path) => vhost_user::open(path, wishes, SharedMemory::new(0, len)?),
            Address::Pci(name) => {
                let (registers, memory) = vfio::open(name, len)?;
                pci::open(registers, wishes, memory)
            }
        }
    }

    pub(crate) fn has(&self, feature: u32) -> bool {
        self.features & 1 << feature != 0
    }

    pub(crate) fn config<const LEN: usize>(&mut self, offset: u32) -> Result<Option<[u8; LEN]>> {
        let mut field = [0; LEN];
        Ok(self.transport.config(offset, &mut field)?.then_some(field))
    }

    /// Takes each queue's index and size.
    pub(crate) fn start(
        mut self,
        queues: impl Iterator<Item = (u16, u16)>,
    ) -> Result<Vec<Channel>> {
        let add = |(index, size)| Ok((index, self.transport.add_queue(index, size)?));
        let rings = queues.map(add).collect::<Result<Vec<_>>>()?;
        self.transport.start()?;
        let transport = Arc::<dyn Transport>::from(self.transport);
        let channel = |(index, ring)| Channel { ring, index, transport: Arc::clone(&transport) };
        Ok(rings.into_iter().map(channel).collect())
    }
}

/// A running queue. The device is closed with its last.
pub(crate) struct Channel {
    pub(crate) ring: Ring,
    index: u16,
    transport: Arc<dyn Transport>,
}

impl Channel {
    /// Shows the device the new chains.
    #[inline]
    pub(crate) fn notify(&mut self) -> Result<()> {
        if self.ring.publish() { self.transport.kick(self.index) } else { Ok(()) }
    }
}

/// Spins until `attempt` gives something.
pub(crate) fn wait<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut deadline = None;
    loop {
        // Where a guest has no stable counter, reading the time is an exit.
        for _ in 0..1 << 12 {
            if let Some(outcome) = attempt()? {
                return Ok(outcome);
            }
            std::hint::spin_loop();
        }
        if Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + PATIENCE) {
            return Err(Error::TimedOut);
        }
    }
}
