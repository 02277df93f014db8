//! Decides when a write must be durable (virtio 1.2, section 5.2.6.2).

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// What a driver has negotiated.
#[derive(Clone, Copy)]
pub(crate) enum Durability {
    AtCompletion,
    AtFlush,
    AsToggled,
}

/// The numbers are saved in inflight logs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Toggle {
    On = 1,
    Off = 2,
    /// No VMM tells us how a guest has left the toggle elsewhere. One that has switched the cache
    /// off sends no flush, so this counts as off until a flush comes.
    Unknown = 3,
}

impl Toggle {
    pub(crate) fn decode(number: u64) -> Option<Self> {
        [Self::On, Self::Off, Self::Unknown].into_iter().find(|&toggle| toggle as u64 == number)
    }
}

pub(crate) struct WriteCache(AtomicU8);

impl Default for WriteCache {
    fn default() -> Self {
        Self((Toggle::On as u8).into())
    }
}

impl WriteCache {
    pub(crate) fn get(&self) -> Toggle {
        Toggle::decode(self.0.load(Relaxed).into()).unwrap_or(Toggle::Unknown)
    }

    pub(crate) fn set(&self, toggle: Toggle) {
        self.0.store(toggle as u8, Relaxed);
    }

    #[inline]
    pub(crate) fn note_flush(&self) {
        // It fails if the toggle is known.
        let _ = self.0.compare_exchange(Toggle::Unknown as u8, Toggle::On as u8, Relaxed, Relaxed);
    }

    #[inline]
    pub(crate) fn is_write_through(&self, durability: Durability) -> bool {
        match durability {
            Durability::AtCompletion => true,
            Durability::AtFlush => false,
            Durability::AsToggled => self.0.load(Relaxed) != Toggle::On as u8,
        }
    }
}
