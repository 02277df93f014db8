//! The state of one connection. Every change goes: detach, change, attach.

mod logs;
mod negotiation;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use gangway_vring::{
    DirtyLog, GuestMemory, InflightLog, MemoryError, Queue, RingError, RingLayout,
};
use negotiation::VHOST_USER_F_PROTOCOL_FEATURES;
use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;

use crate::error::Refusal;
use crate::moderation::Moderator;
use crate::virtqueue::Notifier;
use crate::{Condition, Device, Features, Trouble, Virtqueue};

const SHARE_MEMORY: &str = ". Unless this is a confidential VM's firmware, share the guest's memory: \
                            `gangway args` prints the flags";

/// What the VMM has told us about one queue.
#[derive(Clone, Default)]
pub(crate) struct QueueSetup {
    pub(crate) layout: RingLayout,
    pub(crate) base: u32,
    /// `base` comes from our own last detachment. A VMM's can be out of date.
    pub(crate) base_is_ours: bool,
    pub(crate) used_address_in_log: Option<u64>,
    /// The base at which the ring started in a migration, unless a dirty log has come since.
    start_under_old_log: Option<u32>,
    /// Present from the queue's start until its stop.
    pub(crate) kick: Option<Notifier>,
    pub(crate) call: Option<Notifier>,
    pub(crate) error: Option<Notifier>,
    enabled: bool,
    /// It was disabled while its lead queue ran, and so not as a part of a pause.
    is_retired: bool,
    attached: bool,
    was_ever_attached: bool,
}

pub(crate) struct Session<'a> {
    pub(crate) device: &'a mut dyn Device,
    features: Features,
    protocol: Protocol,
    memory: Arc<GuestMemory>,
    queues: Vec<QueueSetup>,
    inflight_log: Option<InflightLog>,
    dirty_log: Option<Arc<DirtyLog>>,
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
            inflight_log: None,
            dirty_log: None,
            device,
        }
    }

    pub(crate) fn change_memory(
        &mut self,
        change: impl FnOnce(&mut GuestMemory) -> Result<(), MemoryError>,
    ) -> Result<(), Refusal> {
        let mut memory = GuestMemory::clone(&self.memory);
        change(&mut memory)?;
        self.detach_all();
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
            if !(0..self.queues.len()).any(|other| self.is_wanted(other)) {
                if self.is_logging() { self.device.depart() } else { self.device.rest() }
            }
        }
        self.attach(index)?;
        if was_wanted != self.is_wanted(index) {
            self.follow_lead(index)?;
        }
        Ok(result)
    }

    pub(crate) fn enable(&mut self, index: usize, enabled: bool) -> Result<(), Refusal> {
        let is_retired = !enabled && self.lead_runs(index);
        self.change_queue(index, |queue| (queue.enabled, queue.is_retired) = (enabled, is_retired))
    }

    /// Starts or stops the disabled queues that go by the queue `lead`.
    fn follow_lead(&mut self, lead: usize) -> Result<(), Refusal> {
        for index in 0..self.queues.len() {
            if self.device.lead_queue(index) == Some(lead) && !self.is_wanted(index) {
                self.detach(index);
                self.attach(index)?;
            }
        }
        Ok(())
    }

    fn lead_runs(&self, index: usize) -> bool {
        self.device.lead_queue(index).is_some_and(|lead| self.is_wanted(lead))
    }

    pub(crate) fn change_call(&mut self, index: usize, file: Option<File>) -> Result<(), Refusal> {
        let call = file.map(Notifier::new).transpose()?;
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
        self.inflight_log = None;
        self.device.rest();
    }

    /// Whether the queue is started and enabled.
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
        // Any other queue is left alone, so that a VMM which pauses by disabling loses nothing. One
        // that resumes enables the lead first, so only a retired queue may have its chains discarded.
        let is_served = self.is_wanted(index) || self.lead_runs(index);
        let is_retired = setup.is_retired && !self.is_wanted(index);
        let Some(kick) = setup.kick.clone().filter(|_| is_served) else {
            return Ok(());
        };
        if !self.features.has(VIRTIO_F_VERSION_1) {
            return Err(Refusal::LegacyDriver);
        }
        let (memory, status) = (Arc::clone(&self.memory), Arc::clone(self.device.status()));
        let mut ring = match Queue::new(memory, setup.layout, self.ring_features(), setup.base) {
            Ok(ring) => ring,
            // No refusal: firmware may put its ring in private memory, and a VMM may take a region
            // away just to add a larger one.
            Err(error) => {
                let is_outside = matches!(error, RingError::RingOutsideMemory(_));
                let fix = if is_outside { SHARE_MEMORY } else { "" };
                let cause = format_args!("queue {index} cannot run: {error}{fix}");
                status.report(Some(index), Trouble::new(Condition::QueueStopped, cause));
                return Ok(());
            }
        };
        self.admit_guest()?;
        status.note_start_of(index);
        self.take_over(index, &mut ring);

        let setup = &mut self.queues[index];
        let is_inherited = !setup.was_ever_attached && ring.has_run();
        (setup.attached, setup.was_ever_attached) = (true, true);
        let (call, error) = (setup.call.clone(), setup.error.clone());
        // Our predecessor may have died between a completion and its interrupt.
        call.iter().filter(|_| is_inherited).for_each(Notifier::signal);
        let (moderator, broken) = (Moderator::new(setup.layout.size, Instant::now()), false);
        let queue = Virtqueue {
            ring,
            is_inherited,
            is_retired,
            index,
            kick,
            call,
            error,
            status,
            moderator,
            broken,
            since_interrupt: None,
        };
        self.device.attach(queue, self.features);
        self.save_device_state();
        if index == 0 && self.protocol.contains(Protocol::CONFIG) {
            self.device.status().config_notice.remind();
        }
        Ok(())
    }

    fn detach_all(&mut self) {
        (0..self.queues.len()).for_each(|index| self.detach(index));
    }

    fn detach(&mut self, index: usize) {
        let setup = &mut self.queues[index];
        if std::mem::take(&mut setup.attached) {
            let mut queue = self.device.detach(index);
            queue.finish();
            queue.ring.put_back_unanswered();
            // Whoever serves the ring next looks at it first, and then relies on kicks.
            let _ = queue.ring.request_kick();
            queue.count_kicks();
            (setup.base, setup.base_is_ours) = (queue.ring.base(), true);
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
        self.device.status().forget_queues();
        self.device.rest();
        self.device.disconnected();
    }
}
