use std::io;

use gangway_vring::{InflightError, MemoryError, RingError};

/// Why a VMM's message was refused.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(
        "the VMM uses virtqueue {index}, but the device has {count}: raise queues= in its spec"
    )]
    NoSuchQueue { index: usize, count: usize },
    #[error("the VMM acknowledged features {0:#x}, which were not offered")]
    UnofferedFeatures(u64),
    #[error("the VMM acknowledged protocol features {0:#x}, which were not offered")]
    UnofferedProtocolFeatures(u64),
    #[error(
        "the device is behind a vIOMMU, which is not supported: remove the vIOMMU, and keep iommu_platform=on"
    )]
    BehindIommu,
    #[error("the guest uses a legacy virtio driver: virtio 1.0 or later is needed")]
    LegacyDriver,
    #[error("a queue has no kick file descriptor")]
    NoKick,
    #[error("a queue's notifier is not an eventfd")]
    NotEventfd,
    #[error("cannot use a queue's notifier: {0}")]
    Notifier(#[from] io::Error),
    #[error("cannot make an inflight log: {0}")]
    NoInflightLog(io::Error),
    #[error("{0}")]
    Device(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Inflight(#[from] InflightError),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Ring(#[from] RingError),
}

impl From<Refusal> for vhost::vhost_user::Error {
    fn from(refusal: Refusal) -> Self {
        Self::ReqHandlerError(io::Error::other(refusal))
    }
}
