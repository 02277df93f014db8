//! Maps each vhost-user message to a change of the session.

use std::fs::File;

use gangway_vring::{
    DirtyLog, GuestMemory, InflightLog, LogShape, MAX_REGIONS, MAX_RING_SIZE, RegionLayout,
    RingLayout,
};
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
};

use crate::Features;
use crate::error::Refusal;
use crate::state::Session;
use crate::virtqueue::Notifier;

pub(crate) struct Handler<'a> {
    pub(crate) session: Session<'a>,
    /// The VMM has asked for the number of queues, and has done nothing with the device since.
    pub(crate) is_counting_queues: bool,
}

/// A VMM that wants more queues than we have leaves without a word.
impl Drop for Handler<'_> {
    fn drop(&mut self) {
        if self.is_counting_queues {
            let hint = "the VMM never started the device: if it wants more queues, raise queues=";
            self.session.device.status().info(hint);
        }
    }
}

impl Handler<'_> {
    fn log_shape(&self, message: &VhostUserInflight) -> Result<LogShape> {
        let (queues, count) = (usize::from(message.num_queues), self.session.device.queue_count());
        if queues > count {
            return Err(Refusal::NoSuchQueue { index: queues - 1, count }.into());
        }
        // No ring that we serve needs more.
        Ok(LogShape {
            queues: message.num_queues,
            ring_size: message.queue_size.min(MAX_RING_SIZE),
        })
    }
}

fn layout(region: &VhostUserMemoryRegion) -> RegionLayout {
    RegionLayout {
        guest_address: region.guest_phys_addr,
        vmm_address: region.user_addr,
        file_offset: region.mmap_offset,
        size: region.memory_size,
    }
}

fn unsupported<T>(what: &'static str) -> Result<T> {
    Err(Refusal::Unsupported(what).into())
}

impl VhostUserBackendReqHandlerMut for Handler<'_> {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.session.reset();
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.session.offered_features())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.is_counting_queues = false;
        Ok(self.session.negotiate(Features(features))?)
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(self.session.offered_protocol())
    }

    fn set_protocol_features(&mut self, features: u64) -> Result<()> {
        Ok(self.session.negotiate_protocol(features)?)
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        self.is_counting_queues = true;
        Ok(self.session.device.queue_count() as u64)
    }

    /// Fields that are newer than our layout read as zero.
    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        self.is_counting_queues = false;
        self.session.device.status().config_notice.mark_read();
        let config = self.session.device.read_config();
        let padded = config.into_iter().chain(std::iter::repeat(0));
        Ok(padded.skip(offset as usize).take(size as usize).collect())
    }

    fn set_config(&mut self, offset: u32, bytes: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        self.session.device.write_config(offset as usize, bytes);
        self.session.save_device_state();
        Ok(())
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_REGIONS as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.session.change_memory(|memory| {
            *memory = GuestMemory::default();
            regions
                .iter()
                .zip(files)
                .try_for_each(|(region, file)| memory.add(layout(region), file))
        })?;
        Ok(None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _postcopy: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.session.change_memory(|memory| memory.add(layout(region), file))?;
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        Ok(self.session.change_memory(|memory| memory.remove(layout(region)))?)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.session.ring_features().check_size(size).map_err(Refusal::from)?;
        Ok(self.session.change_queue(index as usize, |queue| queue.layout.size = size)?)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        flags: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        log: u64,
    ) -> Result<()> {
        Ok(self.session.change_queue(index as usize, |queue| {
            queue.layout = RingLayout { descriptors, available, used, ..queue.layout };
            queue.used_address_in_log =
                flags.contains(VhostUserVringAddrFlags::VHOST_VRING_F_LOG).then_some(log);
        })?)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        Ok(self.session.change_queue(index as usize, |queue| {
            (queue.base, queue.base_is_ours) = (base, false)
        })?)
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let base = self.session.change_queue(index as usize, |queue| {
            queue.kick = None;
            queue.base
        })?;
        Ok(VhostUserVringState::new(index, base))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        // With no way to wake us, the queue would keep a poller spinning for good.
        let kick = Notifier::new(file.ok_or(Refusal::NoKick)?)?;
        Ok(self.session.change_queue(index.into(), |queue| queue.kick = Some(kick))?)
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        Ok(self.session.change_call(index.into(), file)?)
    }

    fn set_vring_err(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let error = file.map(Notifier::new).transpose()?;
        Ok(self.session.change_queue(index.into(), |queue| queue.error = error)?)
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        Ok(self.session.enable(index as usize, enable)?)
    }

    fn get_inflight_fd(&mut self, wish: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        let shape = self.log_shape(wish)?;
        let file = InflightLog::create_file(shape).map_err(Refusal::NoInflightLog)?;
        Ok((VhostUserInflight { mmap_size: shape.file_len(), mmap_offset: 0, ..*wish }, file))
    }

    fn set_inflight_fd(&mut self, place: &VhostUserInflight, file: File) -> Result<()> {
        let log =
            InflightLog::open(file, place.mmap_offset, place.mmap_size, self.log_shape(place)?);
        Ok(self.session.change_inflight_log(log.map_err(Refusal::from)?)?)
    }

    fn set_log_base(&mut self, place: &VhostUserLog, file: File) -> Result<()> {
        let log = DirtyLog::map(file, place.mmap_offset, place.mmap_size).map_err(Refusal::from)?;
        Ok(self.session.change_dirty_log(log)?)
    }

    // The rest belong to protocol features that we do not offer.

    fn reset_device(&mut self) -> Result<()> {
        unsupported("RESET_DEVICE")
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported("GPU_SET_SOCKET")
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported("GET_SHARED_OBJECT")
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported("SET_DEVICE_STATE_FD")
    }

    fn check_device_state(&mut self) -> Result<()> {
        unsupported("CHECK_DEVICE_STATE")
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported("GET_SHMEM_CONFIG")
    }
}
