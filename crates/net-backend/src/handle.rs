//! The operator's hold on a running port.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gangway_session::DeviceStatus;

use crate::fabric::Shards;
use crate::guest::Shared;
use crate::port::{Egress, Port, PortInfo};
use crate::{Fabric, GuestOptions, NetCounters, PortOptions};

/// Is shown each frame that a port sends, or that the switch hands it. It runs on the pollers, and
/// must not wait.
pub type Observer = Arc<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Clone)]
pub struct PortHandle {
    pub(crate) info: Arc<PortInfo>,
    guest: Option<Arc<Shared>>,
    shards: Shards,
}

impl PortHandle {
    pub(crate) fn new(info: Arc<PortInfo>, guest: Option<Arc<Shared>>, fabric: &Fabric) -> Self {
        Self { info, guest, shards: Arc::clone(&fabric.shards) }
    }

    pub fn status(&self) -> &Arc<DeviceStatus> {
        &self.info.status
    }

    pub fn counters(&self) -> &Arc<NetCounters> {
        &self.info.counters
    }

    /// Takes over the rates, and nothing else.
    pub fn set_rates(&self, options: &PortOptions) {
        self.info.tx_limits.set(options.tx.frames, options.tx.bits);
        self.info.rx_limits.set(options.rx.frames, options.rx.bits);
    }

    /// Takes over the coalescing rules. If they differ, the guest's own are dropped.
    pub fn set_rules(&self, options: &GuestOptions) {
        self.guest.iter().for_each(|guest| guest.set_limits(options));
    }

    /// Returns a key for [`stop_observing`](Self::stop_observing). The observer is also dropped
    /// when the port is removed.
    pub fn observe(&self, observer: Observer) -> u64 {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let key = KEYS.fetch_add(1, Relaxed);
        self.change(move |port| port.observers.push((key, Arc::clone(&observer))));
        key
    }

    pub fn stop_observing(&self, key: u64) {
        self.change(move |port| port.observers.retain(|(other, _)| *other != key));
    }

    fn change(&self, change: impl Fn(&mut Port) + Clone + Send + 'static) {
        for shard in self.shards.iter() {
            let (info, change) = (Arc::clone(&self.info), change.clone());
            shard.call(move |shard, _| {
                let port = &mut shard.ports[info.number];
                if Arc::ptr_eq(&port.info, &info) && !matches!(port.egress, Egress::Removed) {
                    change(port);
                }
            });
        }
    }
}
