//! Whose work a task does, and how much of it there has been.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Names a tenant to the pollers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TenantId(u64);

impl TenantId {
    pub fn unique() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

/// One device's standing with the pollers. It can change while the device's tasks run.
pub struct Account {
    tenant: AtomicU64,
    weight: AtomicU32,
    nanos: AtomicU64,
    /// Of work elsewhere, which its next turns pay for.
    owed_nanos: AtomicU64,
}

impl Default for Account {
    /// That of a tenant of its own.
    fn default() -> Self {
        Self {
            tenant: TenantId::unique().0.into(),
            weight: 1.into(),
            nanos: 0.into(),
            owed_nanos: 0.into(),
        }
    }
}

impl Account {
    /// Give all accounts of a tenant the same weight.
    pub fn assign(&self, tenant: TenantId, weight: u32) {
        self.tenant.store(tenant.0, Relaxed);
        self.weight.store(weight.max(1), Relaxed);
    }

    /// The time that all pollers have worked for the device.
    pub fn poller_time(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    #[inline]
    pub(crate) fn tenant(&self) -> TenantId {
        TenantId(self.tenant.load(Relaxed))
    }

    #[inline]
    pub(crate) fn weight(&self) -> u32 {
        self.weight.load(Relaxed)
    }

    pub(crate) fn owe(&self, time: Duration) {
        self.owed_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    #[inline]
    pub(crate) fn debt(&self) -> Duration {
        Duration::from_nanos(self.owed_nanos.load(Relaxed))
    }

    /// Takes up to `most` off the debt, and returns how much.
    #[inline]
    pub(crate) fn repay(&self, most: Duration) -> Duration {
        let part = |owed: u64| owed.min(most.as_nanos() as u64);
        let repay = |owed: u64| (owed > 0).then(|| owed - part(owed));
        Duration::from_nanos(self.owed_nanos.fetch_update(Relaxed, Relaxed, repay).map_or(0, part))
    }

    #[inline]
    pub(crate) fn add(&self, time: Duration) {
        self.nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}
