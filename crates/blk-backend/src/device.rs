//! The virtio-blk device: its features, its write-cache toggle and its queues.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use gangway_poll::{Pool, TaskHandle};
use gangway_session::{Arrival, Device, DeviceStatus, Features, Virtqueue};
use gangway_vring::DeviceStamp;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH,
    VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
};

use crate::queue::RequestTask;
use crate::write_cache::{Durability, Toggle};
use crate::{Disk, OnFull, PastGuests, config_space};

/// What this VMM has had to do with the write-cache toggle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Contact {
    Nothing,
    /// It keeps an inflight log, and that had no toggle in it.
    BlankLog,
    Read,
    Settled,
}

pub struct BlkDevice {
    disk: Arc<Disk>,
    pollers: Pool,
    running: HashMap<usize, TaskHandle<RequestTask>>,
    contact: Contact,
    has_read_config: bool,
    past_guests: Arc<PastGuests>,
}

impl BlkDevice {
    /// `past_guests` is that of the socket's path, and outlasts the device.
    pub fn new(disk: Arc<Disk>, pollers: Pool, past_guests: Arc<PastGuests>) -> Self {
        let (running, contact) = (HashMap::new(), Contact::Nothing);
        Self { disk, pollers, running, contact, has_read_config: false, past_guests }
    }

    fn durability(&mut self, negotiated: Features, is_inherited: bool) -> Durability {
        let can_flush = negotiated.has(VIRTIO_BLK_F_FLUSH);
        if !negotiated.has(VIRTIO_BLK_F_CONFIG_WCE) {
            return if can_flush { Durability::AtFlush } else { Durability::AtCompletion };
        }
        match self.contact {
            Contact::Nothing => {
                self.disk
                    .status
                    .info("the write cache is off until the guest switches it on again");
                self.settle(Toggle::Off);
            }
            Contact::BlankLog => self.settle(Toggle::Unknown),
            // A migration's target reads the toggle, but the guest goes by what it set before.
            Contact::Read if is_inherited => self.settle(Toggle::Unknown),
            Contact::Read | Contact::Settled => {}
        }
        if can_flush {
            return Durability::AsToggled;
        }
        self.disk.write_cache.set(Toggle::Off);
        Durability::AtCompletion
    }

    fn settle(&mut self, toggle: Toggle) {
        self.contact = Contact::Settled;
        self.disk.write_cache.set(toggle);
    }
}

impl Device for BlkDevice {
    fn status(&self) -> &Arc<DeviceStatus> {
        &self.disk.status
    }

    fn features(&self) -> Features {
        let options = &self.disk.options;
        Features::of(&[
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_CONFIG_WCE,
            VIRTIO_BLK_F_MQ,
        ])
        .with_if(options.size_max.is_some(), VIRTIO_BLK_F_SIZE_MAX)
        .with_if(options.read_only, VIRTIO_BLK_F_RO)
        .with_if(!options.read_only, VIRTIO_BLK_F_WRITE_ZEROES)
        .with_if(!options.read_only && options.discard, VIRTIO_BLK_F_DISCARD)
    }

    fn queue_count(&self) -> usize {
        self.disk.options.queues.into()
    }

    fn has_config(&self) -> bool {
        true
    }

    fn read_config(&mut self) -> Vec<u8> {
        self.contact = self.contact.max(Contact::Read);
        self.has_read_config = true;
        config_space::encode(&self.disk)
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8]) {
        let toggle = config_space::WRITE_BACK.checked_sub(offset).and_then(|at| bytes.get(at));
        let Some(on) = toggle.map(|&byte| byte != 0) else { return };
        let was_on = self.disk.write_cache.get() != Toggle::Off;
        self.settle(if on { Toggle::On } else { Toggle::Off });
        // From now on the guest sends no flush, not even for what it has written already.
        if was_on
            && !on
            && let Err(error) = self.disk.sync()
        {
            self.disk.status.warn(format_args!("cannot flush: {error}"));
        }
    }

    fn saved_state(&self) -> u64 {
        if self.contact < Contact::Read { 0 } else { self.disk.write_cache.get() as u64 }
    }

    fn restore_state(&mut self, saved: u64) {
        match Toggle::decode(saved) {
            Some(toggle) if self.contact != Contact::Settled => self.settle(toggle),
            _ => self.contact = self.contact.max(Contact::BlankLog),
        }
    }

    fn stamp(&self) -> DeviceStamp {
        self.disk.stamp()
    }

    fn arrive(&mut self, guest: Arrival) -> Result<(), Box<dyn Error + Send + Sync>> {
        self.past_guests.admit(guest, self.has_read_config, &self.disk)?;
        Ok(self.disk.take_over(guest.log)?)
    }

    fn depart(&mut self) {
        self.disk.rest();
        self.disk.hand_over_if_at_rest();
    }

    fn rest(&mut self) {
        self.disk.rest();
    }

    fn may_hand_requests_back(&self) -> bool {
        self.disk.options.on_full == OnFull::Wait
    }

    fn attach(&mut self, queue: Virtqueue, negotiated: Features) {
        let durability = self.durability(negotiated, queue.is_inherited);
        let (index, kick) = (queue.index(), queue.kick_file());
        let task = RequestTask::new(queue, Arc::clone(&self.disk), durability);
        let account = Some(Arc::clone(&self.disk.status.account));
        self.running.insert(index, self.pollers.least_loaded().attach(task, kick, account));
    }

    fn detach(&mut self, index: usize) -> Virtqueue {
        self.running
            .remove(&index)
            .expect("the session detaches only what it attached")
            .detach()
            .queue
    }

    fn disconnected(&mut self) {
        (self.contact, self.has_read_config) = (Contact::Nothing, false);
        self.disk.write_cache.set(Toggle::On);
    }
}
