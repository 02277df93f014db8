//! The virtio-blk device: its features, its write-cache toggle and its queues.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_poll::{Pool, TaskHandle};
use gangway_session::{Device, DeviceStatus, Features, Virtqueue};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH,
    VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
};

use crate::disk::Durability;
use crate::queue::RequestQueue;
use crate::{Disk, config_space};

pub struct BlkDevice {
    disk: Arc<Disk>,
    pollers: Pool,
    running: HashMap<usize, TaskHandle<RequestQueue>>,
    /// This VMM has read or written the write-cache toggle.
    toggle_is_agreed: bool,
}

impl BlkDevice {
    pub fn new(disk: Arc<Disk>, pollers: Pool) -> Self {
        Self { disk, pollers, running: HashMap::new(), toggle_is_agreed: false }
    }

    fn durability(&mut self, negotiated: Features) -> Durability {
        let can_flush = negotiated.has(VIRTIO_BLK_F_FLUSH);
        if !negotiated.has(VIRTIO_BLK_F_CONFIG_WCE) {
            return if can_flush { Durability::AtFlush } else { Durability::AtCompletion };
        }
        // A VMM that reconnects does not tell us that its guest has switched the cache off.
        if !std::mem::replace(&mut self.toggle_is_agreed, true) {
            self.disk.status.info("the write cache is off until the guest switches it on again");
            self.disk.write_back.store(false, Relaxed);
        }
        self.disk.write_back.fetch_and(can_flush, Relaxed);
        if can_flush { Durability::AsToggled } else { Durability::AtCompletion }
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
        self.toggle_is_agreed = true;
        config_space::encode(&self.disk)
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8]) {
        let toggle = config_space::WRITE_BACK.checked_sub(offset).and_then(|at| bytes.get(at));
        let Some(on) = toggle.map(|&byte| byte != 0) else { return };
        self.toggle_is_agreed = true;
        let was_on = self.disk.write_back.swap(on, Relaxed);
        // From now on the guest sends no flush, not even for what it has written already.
        if was_on
            && !on
            && let Err(error) = self.disk.sync()
        {
            self.disk.status.warn(format_args!("cannot flush: {error}"));
        }
    }

    fn attach(&mut self, queue: Virtqueue, negotiated: Features) {
        let (index, kick) = (queue.index(), queue.kick_file());
        let task = RequestQueue::new(queue, Arc::clone(&self.disk), self.durability(negotiated));
        self.running.insert(index, self.pollers.least_loaded().attach(task, Some(kick)));
    }

    fn detach(&mut self, index: usize) -> Virtqueue {
        self.running
            .remove(&index)
            .expect("the session detaches only what it attached")
            .detach()
            .queue
    }

    fn disconnected(&mut self) {
        self.toggle_is_agreed = false;
        self.disk.write_back.store(true, Relaxed);
    }
}
