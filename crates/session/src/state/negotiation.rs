//! The features of the device, and those of the protocol.

use gangway_vring::RingFeatures;
use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::Session;
use crate::Features;
use crate::error::Refusal;

pub(super) const VHOST_F_LOG_ALL: u32 = 26;
pub(super) const VHOST_USER_F_PROTOCOL_FEATURES: u32 = 30;

impl Session<'_> {
    pub(crate) fn offered_features(&self) -> u64 {
        let common = Features::of(&[
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_F_RING_PACKED,
            VHOST_F_LOG_ALL,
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
            | Protocol::LOG_SHMFD
            | Protocol::CONFIGURE_MEM_SLOTS;
        offer.set(Protocol::CONFIG, self.device.has_config());
        offer.set(Protocol::RARP, self.device.can_announce());
        offer.set(Protocol::INFLIGHT_SHMFD, !self.completes_in_order());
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
        match features.0 ^ self.features.0 {
            0 => return Ok(()),
            change if change == 1 << VHOST_F_LOG_ALL => self.detach_all(),
            _ => self.abandon_all(),
        }
        self.features = features;
        self.attach_all()
    }

    pub(crate) fn ring_features(&self) -> RingFeatures {
        RingFeatures {
            indirect: self.features.has(VIRTIO_RING_F_INDIRECT_DESC),
            event_index: self.features.has(VIRTIO_RING_F_EVENT_IDX),
            packed: self.features.has(VIRTIO_F_RING_PACKED),
            in_order: self.features.has(VIRTIO_F_IN_ORDER),
        }
    }

    /// Then the ring alone shows what is unfinished.
    pub(super) fn completes_in_order(&self) -> bool {
        self.device.features().has(VIRTIO_F_IN_ORDER)
    }
}
