use std::error::Error;
use std::sync::Arc;

use gangway_vring::{DeviceStamp, FileId};

use crate::{DeviceStatus, Virtqueue};

/// A set of virtio feature bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub(crate) u64);

impl Features {
    pub fn of(bits: &[u32]) -> Self {
        bits.iter().fold(Self(0), |features, &bit| features.with_if(true, bit))
    }

    #[must_use]
    pub fn with_if(self, condition: bool, bit: u32) -> Self {
        Self(self.0 | u64::from(condition) << bit)
    }

    pub fn has(self, bit: u32) -> bool {
        self.0 & 1 << bit != 0
    }
}

/// What is known of a guest whose queue is about to start.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    /// The ID of its inflight log.
    pub log: Option<u64>,
    /// The device that has last used that log.
    pub stamp: DeviceStamp,
    pub memory: Option<FileId>,
}

/// A virtio device, as its session sees it. It serves one VMM after another.
pub trait Device: Send {
    fn status(&self) -> &Arc<DeviceStatus>;

    /// The features of this type of device. The session adds those of the rings and the transport.
    fn features(&self) -> Features;

    /// The most virtqueues that a VMM may use.
    fn queue_count(&self) -> usize;

    /// For a queue that must be emptied even while it is disabled: the queue whose running shows
    /// that the device as a whole is not paused.
    fn lead_queue(&self, _index: usize) -> Option<usize> {
        None
    }

    /// Otherwise the VMM keeps the configuration space.
    fn has_config(&self) -> bool {
        false
    }

    fn read_config(&mut self) -> Vec<u8> {
        Vec::new()
    }

    /// Bytes of fields that are read-only are ignored.
    fn write_config(&mut self, _offset: usize, _bytes: &[u8]) {}

    /// What a successor needs to know, through the inflight log. Zero is nothing.
    fn saved_state(&self) -> u64 {
        0
    }

    fn restore_state(&mut self, _saved: u64) {}

    fn can_announce(&self) -> bool {
        false
    }

    /// Tells the network that the guest with this MAC address is now here.
    fn announce(&mut self, _address: [u8; 6]) {}

    /// What this device's inflight logs are marked with.
    fn stamp(&self) -> DeviceStamp {
        DeviceStamp::default()
    }

    /// A queue is about to start. Takes back what [`depart`](Self::depart) gave up, and waits for
    /// any I/O that is left of a predecessor with the same inflight log. An error refuses the guest.
    fn arrive(&mut self, guest: Arrival) -> Result<(), Box<dyn Error + Send + Sync>>;

    /// All queues have stopped in a migration. Gives up what the guest's next back end needs.
    fn depart(&mut self);

    /// All queues have stopped for another reason. A guest that is paused may yet move elsewhere.
    fn rest(&mut self) {}

    /// Whether [`detach`](Self::detach) may leave requests unanswered.
    fn may_hand_requests_back(&self) -> bool {
        false
    }

    /// Starts to serve a queue.
    fn attach(&mut self, queue: Virtqueue, negotiated: Features);

    /// Hands an attached queue back, with no I/O under way. The session publishes what is left, and
    /// puts unanswered requests back into the ring.
    fn detach(&mut self, index: usize) -> Virtqueue;

    /// A detached queue is not about to come back, so nothing should wait for it.
    fn abandon(&mut self, _index: usize) {}

    /// The VMM has left, and every queue has been abandoned.
    fn disconnected(&mut self) {}
}
