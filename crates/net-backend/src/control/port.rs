//! The operator's hold on a running port.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gangway_poll::TaskHandle;
use gangway_session::DeviceStatus;

use super::tap::TapControl;
use crate::counters::NetCounters;
use crate::egress::RxState;
use crate::forward::{Egress, Forwarder, Observer, Port};
use crate::options::{GuestOptions, PortInfo, PortOptions};

pub(crate) type Forwarders = Arc<[TaskHandle<Forwarder>]>;

#[derive(Clone)]
pub(super) enum Kind {
    Guest(Arc<RxState>),
    Tap(Arc<TapControl>),
    Nic,
}

#[derive(Clone)]
pub struct PortControl {
    pub(super) info: Arc<PortInfo>,
    pub(super) kind: Kind,
    pub(super) forwarders: Forwarders,
}

impl PortControl {
    pub fn status(&self) -> &Arc<DeviceStatus> {
        &self.info.status
    }

    pub fn counters(&self) -> &Arc<NetCounters> {
        &self.info.counters
    }

    pub(super) fn set_rates(&self, options: &PortOptions) {
        self.info.tx_limits.set(options.tx.frames, options.tx.bits);
        self.info.rx_limits.set(options.rx.frames, options.rx.bits);
    }

    /// Takes over the coalescing rules. If they differ, the guest's own are dropped.
    pub fn set_rules(&self, options: &GuestOptions) {
        if let Kind::Guest(guest) = &self.kind {
            guest.set_limits(options);
        }
    }

    /// Returns a key for [`stop_observing`](Self::stop_observing). The observer is also dropped
    /// when the port is removed.
    pub fn observe(&self, observer: Observer) -> u64 {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let key = KEYS.fetch_add(1, Relaxed);
        self.tap().into_iter().for_each(TapControl::add_observer);
        self.change(move |port| port.observers.push((key, Arc::clone(&observer))));
        key
    }

    pub fn stop_observing(&self, key: u64) {
        self.change(move |port| port.observers.retain(|(other, _)| *other != key));
        self.tap().into_iter().for_each(TapControl::remove_observer);
    }

    pub(super) fn tap(&self) -> Option<&TapControl> {
        match &self.kind {
            Kind::Tap(tap) => Some(tap),
            Kind::Guest(_) | Kind::Nic => None,
        }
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
