//! The operator's hold on a running port.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gangway_poll::TaskHandle;
use gangway_session::DeviceStatus;

use crate::counters::NetCounters;
use crate::egress::RxState;
use crate::forward::{Egress, Forwarder, Observer, Port};
use crate::options::{GuestOptions, PortInfo, PortOptions};

pub(crate) type Forwarders = Arc<[TaskHandle<Forwarder>]>;

#[derive(Clone)]
pub struct PortControl {
    pub(crate) info: Arc<PortInfo>,
    guest: Option<Arc<RxState>>,
    forwarders: Forwarders,
}

impl PortControl {
    pub(crate) fn new(
        info: Arc<PortInfo>,
        guest: Option<Arc<RxState>>,
        forwarders: &Forwarders,
    ) -> Self {
        Self { info, guest, forwarders: Arc::clone(forwarders) }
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
        for forwarder in self.forwarders.iter() {
            let (info, change) = (Arc::clone(&self.info), change.clone());
            forwarder.call(move |forwarder, _| {
                let port = &mut forwarder.ports[info.number];
                if Arc::ptr_eq(&port.info, &info) && !matches!(port.egress, Egress::Removed) {
                    change(port);
                }
            });
        }
    }
}
