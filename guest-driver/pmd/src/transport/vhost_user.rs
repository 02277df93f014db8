//! Reaches a device over a vhost-user socket, in the place of a VMM.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::{VhostBackend, VringConfigData};
use virtio_bindings::virtio_config::{VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_VERSION_1};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use vmm_sys_util::poll::PollContext;

use super::{Device, Transport, Wishes};
use crate::memory::SharedMemory;
use crate::ring::{Completion, Ring};
use crate::{Error, Result};

const MAX_QUEUES: u64 = 256;

pub struct Connection {
    /// For messages that have no method here.
    pub frontend: Frontend,
    memory: SharedMemory,
    features: u64,
}

impl Connection {
    /// Connects, negotiates exactly the given feature bits, and shares `memory`.
    pub fn open(socket: &Path, features: &[u32], memory: &SharedMemory) -> Result<Self> {
        let wanted = features.iter().fold(1 << VIRTIO_F_VERSION_1, |wanted, bit| wanted | 1 << bit);
        Self::with(Frontend::connect(socket, MAX_QUEUES)?, wanted, memory)
    }

    fn with(frontend: Frontend, features: u64, memory: &SharedMemory) -> Result<Self> {
        let features = features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        let mut connection = Self { frontend, memory: memory.clone(), features };
        connection.negotiate().map(|()| connection)
    }

    /// Hangs up, and connects again as before. No queue is started.
    pub fn reopen(&mut self, socket: &Path) -> Result<()> {
        self.frontend = Frontend::connect(socket, MAX_QUEUES)?;
        self.negotiate()
    }

    fn negotiate(&mut self) -> Result<()> {
        let (frontend, wanted) = (&mut self.frontend, self.features);
        frontend.set_owner()?;
        if let missing @ 1.. = wanted & !frontend.get_features()? {
            return Err(Error::MissingFeatures(missing));
        }
        let known = VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::INFLIGHT_SHMFD
            | VhostUserProtocolFeatures::LOG_SHMFD
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS;
        let protocol = frontend.get_protocol_features()? & known;
        frontend.set_protocol_features(protocol)?;
        // From here on, each call returns only once the device has acted on it.
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        frontend.set_features(wanted)?;
        frontend.set_mem_table(&[self.memory.describe()])?;
        Ok(())
    }

    pub fn features(&self) -> u64 {
        self.features
    }

    /// The first `len` bytes of the device's configuration space.
    pub fn config(&mut self, len: u32) -> Result<Vec<u8>> {
        let blank = vec![0; len as usize];
        Ok(self.frontend.get_config(0, len, VhostUserConfigFlags::empty(), &blank)?.1)
    }

    /// Makes a queue as if `passed` entries had gone through it, and starts it.
    pub fn add_queue(&mut self, index: usize, size: u16, passed: u16) -> Result<Queue> {
        let eventfd = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC);
        let ring = Ring::new(&self.memory, size, self.features, passed)?;
        let queue = Queue { ring, index, kick: eventfd()?, call: eventfd()?, error: eventfd()? };
        self.start(&queue, queue.ring.base())?;
        Ok(queue)
    }

    pub fn describe(&self, queue: &Queue) -> VringConfigData {
        self.memory.describe_ring(queue.ring.parts())
    }

    /// Starts a queue at position `base` of its available ring.
    pub fn start(&mut self, queue: &Queue, base: u16) -> Result<()> {
        let (index, ring) = (queue.index, self.describe(queue));
        self.frontend.set_vring_num(index, ring.queue_size)?;
        self.frontend.set_vring_addr(index, &ring)?;
        self.frontend.set_vring_base(index, base)?;
        self.frontend.set_vring_call(index, &queue.call)?;
        self.frontend.set_vring_err(index, &queue.error)?;
        self.frontend.set_vring_kick(index, &queue.kick)?;
        Ok(self.frontend.set_vring_enable(index, true)?)
    }

    /// Stops a queue, and returns the base at which to start it again.
    pub fn stop(&mut self, queue: &Queue) -> Result<u16> {
        Ok(self.frontend.get_vring_base(queue.index)? as u16)
    }
}

/// A ring with its notifiers.
pub struct Queue {
    pub ring: Ring,
    index: usize,
    kick: EventFd,
    call: EventFd,
    error: EventFd,
}

impl Queue {
    /// Shows the device the new chains, with a kick if it wants one.
    pub fn notify(&mut self) -> Result<()> {
        if self.ring.publish() { self.kick() } else { Ok(()) }
    }

    pub fn kick(&self) -> Result<()> {
        Ok(self.kick.write(1)?)
    }

    /// Sleeps until the next completion. `None` if `timeout` passes with no interrupt, even if the
    /// completion came without one.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        loop {
            if let Some(completion) = self.ring.pop()? {
                return Ok(Some(completion));
            }
            if self.ring.request_interrupt() && !await_signal(&self.call, timeout)? {
                return Ok(None);
            }
        }
    }

    /// Waits for the device to report that it has given up on this queue.
    pub fn wait_for_error(&self, timeout: Duration) -> Result<bool> {
        await_signal(&self.error, timeout)
    }
}

struct Socket {
    connection: Connection,
    /// By queue.
    kicks: BTreeMap<u16, EventFd>,
}

pub(super) fn open(socket: &Path, wishes: &Wishes, memory: SharedMemory) -> Result<Device> {
    let frontend = Frontend::connect(socket, MAX_QUEUES)?;
    // To some back ends, this one means an IOMMU.
    let features = wishes.choose(frontend.get_features()? & !(1 << VIRTIO_F_ACCESS_PLATFORM))?;
    let connection = Connection::with(frontend, features, &memory)?;
    Ok(Device {
        transport: Box::new(Socket { connection, kicks: BTreeMap::new() }),
        memory,
        features,
    })
}

impl Transport for Socket {
    fn config(&mut self, offset: u32, field: &mut [u8]) -> Result<bool> {
        let protocol = self.connection.frontend.get_protocol_features()?;
        if !protocol.contains(VhostUserProtocolFeatures::CONFIG) {
            return Ok(false);
        }
        let space = self.connection.config(offset + field.len() as u32)?;
        let bytes = space.get(offset as usize..).filter(|bytes| bytes.len() == field.len());
        field.copy_from_slice(bytes.ok_or(Error::Lie("sent a short configuration".into()))?);
        Ok(true)
    }

    fn add_queue(&mut self, index: u16, size: u16) -> Result<Ring> {
        if index > 1 && self.connection.frontend.get_queue_num()? <= index.into() {
            return Err(Error::TooFewQueues);
        }
        let Queue { mut ring, kick, .. } = self.connection.add_queue(index.into(), size, 0)?;
        ring.suppress_interrupts();
        self.kicks.insert(index, kick);
        Ok(ring)
    }

    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    fn kick(&self, index: u16) -> Result<()> {
        Ok(self.kicks[&index].write(1)?)
    }
}

fn await_signal(eventfd: &EventFd, timeout: Duration) -> Result<bool> {
    let poll = || {
        let context = PollContext::<()>::new()?;
        context.add(eventfd, ())?;
        Ok::<_, vmm_sys_util::errno::Error>(
            context.wait_timeout(timeout)?.iter_readable().count() > 0,
        )
    };
    Ok(poll().map_err(std::io::Error::from)? && eventfd.read()? > 0)
}
