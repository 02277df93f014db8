//! The state of one connection. Every change goes: detach, change, attach.

use std::fs::File;
use std::sync::Arc;

use gangway_vring::{GuestMemory, MemoryError, Queue, RingFeatures, RingLayout};
use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::error::Refusal;
use crate::virtqueue::Notifier;
use crate::{Device, Features, Virtqueue};

const VHOST_USER_F_PROTOCOL_FEATURES: u32 = 30;

/// What the VMM has told us about one queue.
#[derive(Clone, Default)]
pub(crate) struct QueueSetup {
    pub(crate) layout: RingLayout,
    pub(crate) base: u32,
    /// Present from the queue's start until its stop.
    pub(crate) kick: Option<Notifier>,
    pub(crate) call: Option<Notifier>,
    pub(crate) error: Option<Notifier>,
    pub(crate) enabled: bool,
    attached: bool,
}

pub(crate) struct Session<'a> {
    pub(crate) device: &'a mut dyn Device,
    features: Features,
    protocol: Protocol,
    memory: Arc<GuestMemory>,
    queues: Vec<QueueSetup>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(device: &'a mut dyn Device) -> Self {
        // A VMM that reconnects keeps what it read from our predecessor.
        device.status().config_notice.announce();
        Self {
            features: Features::default(),
            protocol: Protocol::empty(),
            memory: Arc::default(),
            queues: vec![QueueSetup::default(); device.queue_count()],
            device,
        }
    }

    pub(crate) fn offered_features(&self) -> u64 {
        let common = Features::of(&[
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_F_RING_PACKED,
            VHOST_USER_F_PROTOCOL_FEATURES,
            // QEMU demands this for a confidential VM, with REPLY_ACK and BACKEND_REQ.
            VIRTIO_F_ACCESS_PLATFORM,
        ]);
        common.0 | self.device.features().0
    }

    pub(crate) fn offered_protocol(&self) -> Protocol {
        let mut offer = Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::BACKEND_REQ
            | Protocol::CONFIGURE_MEM_SLOTS;
        offer.set(Protocol::CONFIG, self.device.has_config());
        offer
    }

    pub(crate) fn negotiate_protocol(&mut self, bits: u64) -> Result<(), Refusal> {
        match bits & !self.offered_protocol().bits() {
            0 => self.protocol = Protocol::from_bits_truncate(bits),
            extra => return Err(Refusal::UnofferedProtocolFeatures(extra)),
        }
        Ok(())
    }

    pub(crate) fn acks_replies(&self) -> bool {
        self.protocol.contains(Protocol::REPLY_ACK)
    }

    pub(crate) fn negotiate(&mut self, features: Features) -> Result<(), Refusal> {
        if let extra @ 1.. = features.0 & !self.offered_features() {
            return Err(Refusal::UnofferedFeatures(extra));
        }
        // QEMU clears this bit unless addresses need a vIOMMU's translation, which we would have to
        // ask for over BACKEND_REQ. cloud-hypervisor leaves it set for a confidential VM, but has
        // no such channel and uses guest-physical addresses.
        if features.has(VIRTIO_F_ACCESS_PLATFORM) && self.protocol.contains(Protocol::BACKEND_REQ) {
            return Err(Refusal::BehindIommu);
        }
        // QEMU repeats the message for each queue pair, while the earlier ones run.
        if features != self.features {
            self.abandon_all();
            self.features = features;
            self.attach_all()?;
        }
        Ok(())
    }

    pub(crate) fn ring_features(&self) -> RingFeatures {
        RingFeatures {
            indirect: self.features.has(VIRTIO_RING_F_INDIRECT_DESC),
            event_index: self.features.has(VIRTIO_RING_F_EVENT_IDX),
            packed: self.features.has(VIRTIO_F_RING_PACKED),
            in_order: self.features.has(VIRTIO_F_IN_ORDER),
        }
    }

    pub(crate) fn change_memory(
        &mut self,
        change: impl FnOnce(&mut GuestMemory) -> Result<(), MemoryError>,
    ) -> Result<(), Refusal> {
        let mut memory = GuestMemory::clone(&self.memory);
        change(&mut memory)?;
        (0..self.queues.len()).for_each(|index| self.detach(index));
        self.memory = Arc::new(memory);
        self.attach_all()
    }

    pub(crate) fn change_queue<R>(
        &mut self,
        index: usize,
        change: impl FnOnce(&mut QueueSetup) -> R,
    ) -> Result<R, Refusal> {
        if index >= self.queues.len() {
            return Err(Refusal::NoSuchQueue { index, count: self.queues.len() });
        }
        self.detach(index);
        let was_wanted = self.is_wanted(index);
        let result = change(&mut self.queues[index]);
        if was_wanted && !self.is_wanted(index) {
            self.device.abandon(index);
        }
        self.attach(index)?;
        Ok(result)
    }

    pub(crate) fn change_call(&mut self, index: usize, file: Option<File>) -> Result<(), Refusal> {
        let call = file.map(Notifier::outgoing).transpose()?;
        let was_running = self.queues.get(index).is_some_and(|queue| queue.attached);
        // The last interrupt may have gone to a file that the VMM no longer reads.
        let catch_up = call.clone().filter(|_| was_running);
        self.change_queue(index, |queue| queue.call = call)?;
        catch_up.inspect(|call| call.signal());
        Ok(())
    }

    /// Stops every queue, and forgets how it was set up.
    pub(crate) fn reset(&mut self) {
        self.abandon_all();
        self.queues.fill(QueueSetup::default());
    }

    /// A disabled queue is left alone, so that a VMM which pauses that way loses nothing.
    fn is_wanted(&self, index: usize) -> bool {
        let queue = &self.queues[index];
        let always_enabled = self.features != Features::default()
            && !self.features.has(VHOST_USER_F_PROTOCOL_FEATURES);
        queue.kick.is_some() && (queue.enabled || always_enabled)
    }

    fn attach_all(&mut self) -> Result<(), Refusal> {
        (0..self.queues.len()).try_for_each(|index| self.attach(index))
    }

    fn attach(&mut self, index: usize) -> Result<(), Refusal> {
        let setup = &self.queues[index];
        let Some(kick) = setup.kick.clone().filter(|_| self.is_wanted(index)) else {
            return Ok(());
        };
        if !self.features.has(VIRTIO_F_VERSION_1) {
            return Err(Refusal::LegacyDriver);
        }
        let status = Arc::clone(self.device.status());
        match Queue::new(Arc::clone(&self.memory), setup.layout, self.ring_features(), setup.base) {
            Ok(ring) => {
                let (call, error) = (setup.call.clone(), setup.error.clone());
                let queue = Virtqueue { ring, index, kick, call, error, status, broken: false };
                self.device.attach(queue, self.features);
                self.queues[index].attached = true;
                if index == 0 && self.protocol.contains(Protocol::CONFIG) {
                    self.device.status().config_notice.remind();
                }
            }
            // No refusal: firmware may put its ring in private memory, and a VMM may take a region
            // away just to add a larger one.
            Err(error) => status.warn(format_args!("queue {index} cannot run: {error}")),
        }
        Ok(())
    }

    fn detach(&mut self, index: usize) {
        let setup = &mut self.queues[index];
        if std::mem::take(&mut setup.attached) {
            let mut queue = self.device.detach(index);
            // Whoever serves the ring next looks at it first, and then relies on kicks.
            let _ = queue.ring.request_kick();
            queue.count_kicks();
            setup.base = queue.ring.base();
        }
    }

    fn abandon_all(&mut self) {
        for index in 0..self.queues.len() {
            self.detach(index);
            if self.is_wanted(index) {
                self.device.abandon(index);
            }
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.abandon_all();
        self.device.status().config_notice.set_channel(None);
        self.device.disconnected();
    }
}
