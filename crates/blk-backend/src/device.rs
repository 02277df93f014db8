//! The virtio-blk device: its features, its configuration space and its queues.

use std::collections::HashMap;
use std::mem::offset_of;
use std::sync::Arc;

use gangway_poll::{Operation, Pool, SECTOR_LEN, TaskHandle};
use gangway_session::{Device, DeviceStatus, Features, Virtqueue};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, virtio_blk_config,
};

use crate::queue::RequestQueue;
use crate::{BlkCounters, SERIAL_LEN, Store};

pub struct BlkOptions {
    pub name: String,
    /// Cut to [`SERIAL_LEN`] bytes.
    pub serial: String,
    pub queues: u16,
    /// The buffers in a request, as advice to the driver. Larger requests are served too.
    pub seg_max: u32,
    /// The bytes in a buffer, likewise.
    pub size_max: Option<u32>,
}

/// What all queues of a device share.
pub(crate) struct Disk {
    pub(crate) store: Arc<Store>,
    pub(crate) serial: [u8; SERIAL_LEN],
    pub(crate) status: Arc<DeviceStatus>,
    pub(crate) counters: Arc<BlkCounters>,
}

pub struct BlkDevice {
    disk: Arc<Disk>,
    options: BlkOptions,
    pollers: Pool,
    running: HashMap<usize, TaskHandle<RequestQueue>>,
}

impl BlkDevice {
    pub fn new(store: Arc<Store>, options: BlkOptions, pollers: Pool) -> Self {
        let serial =
            std::array::from_fn(|at| options.serial.as_bytes().get(at).copied().unwrap_or(0));
        let status = Arc::new(DeviceStatus::new(options.name.clone(), "blk"));
        let disk = Arc::new(Disk { store, serial, status, counters: Arc::default() });
        Self { disk, options, pollers, running: HashMap::new() }
    }

    pub fn counters(&self) -> Arc<BlkCounters> {
        Arc::clone(&self.disk.counters)
    }
}

impl Device for BlkDevice {
    fn status(&self) -> &Arc<DeviceStatus> {
        &self.disk.status
    }

    fn features(&self) -> Features {
        Features::of(&[
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_MQ,
        ])
        .with_if(self.options.size_max.is_some(), VIRTIO_BLK_F_SIZE_MAX)
        .with_if(self.disk.store.read_only, VIRTIO_BLK_F_RO)
    }

    fn queue_count(&self) -> usize {
        self.options.queues.into()
    }

    fn config(&self) -> Option<Vec<u8>> {
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        let mut set =
            |offset: usize, value: &[u8]| config[offset..][..value.len()].copy_from_slice(value);
        set(offset_of!(virtio_blk_config, capacity), &self.disk.store.sectors.to_le_bytes());
        set(
            offset_of!(virtio_blk_config, size_max),
            &self.options.size_max.unwrap_or(0).to_le_bytes(),
        );
        set(offset_of!(virtio_blk_config, seg_max), &self.options.seg_max.to_le_bytes());
        set(offset_of!(virtio_blk_config, blk_size), &(SECTOR_LEN as u32).to_le_bytes());
        set(offset_of!(virtio_blk_config, num_queues), &self.options.queues.to_le_bytes());
        Some(config)
    }

    fn attach(&mut self, queue: Virtqueue, negotiated: Features) {
        let write = if negotiated.has(VIRTIO_BLK_F_FLUSH) {
            Operation::Write
        } else {
            Operation::WriteThrough
        };
        let (index, kick) = (queue.index(), queue.kick_file());
        let task = RequestQueue::new(queue, Arc::clone(&self.disk), write);
        self.running.insert(index, self.pollers.least_loaded().attach(task, Some(kick)));
    }

    fn detach(&mut self, index: usize) -> Virtqueue {
        self.running
            .remove(&index)
            .expect("the session detaches only what it attached")
            .detach()
            .queue
    }
}
