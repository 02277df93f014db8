//! The least virtio-blk device that the stock rust-vmm crates make: one queue, and blocking calls.

use std::error::Error;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Arc, RwLock};

use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueT;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};

const SECTOR_LEN: u64 = 512;
const NULL_LEN: u64 = 1 << 30;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

struct StockDisk {
    image: Option<File>,
    sectors: u64,
    memory: GuestMemoryAtomic<GuestMemoryMmap>,
}

/// Serves one connection. Without an image, it moves no data.
pub fn serve_stock_disk(socket: &Path, image: Option<File>) -> Outcome<()> {
    let len = image.as_ref().map_or(Ok(NULL_LEN), |mut file| file.seek(SeekFrom::End(0)))?;
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let disk = StockDisk { image, sectors: len / SECTOR_LEN, memory: memory.clone() };
    VhostUserDaemon::new("stock".into(), Arc::new(RwLock::new(disk)), memory)
        .and_then(|mut daemon| daemon.serve(socket))
        .map_err(|error| error.to_string().into())
}

impl StockDisk {
    /// Returns the bytes that it wrote to the chain.
    fn execute(&mut self, memory: &GuestMemoryMmap, chain: &[Descriptor]) -> Outcome<u32> {
        let [header, data, status] = chain else { return Err("not one buffer of data".into()) };
        let [kind, sector]: [u64; 2] = memory.read_obj(header.addr())?;
        if let Some(image) = &mut self.image {
            image.seek(SeekFrom::Start(sector * SECTOR_LEN))?;
            let (address, len) = (data.addr(), data.len() as usize);
            match kind as u32 {
                VIRTIO_BLK_T_IN => memory.read_exact_volatile_from(address, image, len)?,
                VIRTIO_BLK_T_OUT => memory.write_all_volatile_to(address, image, len)?,
                _ => return Err("neither a read nor a write".into()),
            }
        }
        memory.write_obj(0u8, status.addr())?;
        Ok(1 + if data.is_write_only() { data.len() } else { 0 })
    }

    fn drain(&mut self, ring: &VringMutex) -> Outcome<()> {
        let (memory, mut ring, mut buffers) = (self.memory.memory(), ring.get_mut(), Vec::new());
        loop {
            ring.disable_notification()?;
            while let Some(chain) = ring.get_queue_mut().pop_descriptor_chain(&*memory) {
                let head = chain.head_index();
                buffers.splice(.., chain);
                ring.add_used(head, self.execute(&memory, &buffers)?)?;
            }
            if ring.needs_notification()? {
                ring.signal_used_queue()?;
            }
            if !ring.enable_notification()? {
                return Ok(());
            }
        }
    }
}

impl VhostUserBackendMut for StockDisk {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        1
    }

    fn max_queue_size(&self) -> usize {
        1024
    }

    fn features(&self) -> u64 {
        let protocol = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | protocol
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
    }

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let space = self.sectors.to_le_bytes().into_iter().chain(std::iter::repeat(0));
        space.skip(offset as usize).take(size as usize).collect()
    }

    fn set_event_idx(&mut self, _: bool) {}

    fn update_memory(&mut self, memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn exit_event(&self, _: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK).ok()
    }

    fn handle_event(
        &mut self,
        _: u16,
        _: EventSet,
        rings: &[VringMutex],
        _: usize,
    ) -> io::Result<()> {
        self.drain(&rings[0]).map_err(io::Error::other)
    }
}
