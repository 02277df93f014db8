//! The control plane's hold on the network: it starts the forwarders, and adds and removes ports.

use std::io;
use std::sync::Arc;

use gangway_poll::{Pool, Throttle};
use gangway_session::DeviceStatus;

use super::port::{Forwarders, PortControl};
use crate::forward::{Egress, Forwarder, Mailboxes, Port};
use crate::options::{PortInfo, PortOptions};

/// All switches of a daemon. Each comes to be with its first port.
pub struct Switches {
    pub(crate) forwarders: Forwarders,
    /// By number, with gaps.
    ports: Vec<Option<Arc<PortInfo>>>,
    guests_so_far: usize,
}

impl Switches {
    pub fn start(pool: &Pool) -> io::Result<Self> {
        let ends = pool.pollers().iter().zip(Mailboxes::mesh(pool.pollers().len())?);
        let forwarders = ends.map(|(poller, mailboxes)| {
            let bell = mailboxes.bell();
            poller.attach(Forwarder::new(mailboxes), Some(bell))
        });
        Ok(Self { forwarders: forwarders.collect(), ports: Vec::new(), guests_so_far: 0 })
    }

    /// Guests take turns, so that those with one queue pair each spread over the pollers too.
    pub(crate) fn next_first_forwarder(&mut self) -> usize {
        self.guests_so_far += 1;
        (self.guests_so_far - 1) % self.forwarders.len()
    }

    fn switch_number(&self, name: &str) -> usize {
        let ports = || self.ports.iter().flatten();
        let unused =
            || (0..self.ports.len()).find(|&number| ports().all(|port| port.switch != number));
        let existing = ports().find(|port| port.options.switch == name).map(|port| port.switch);
        existing.or_else(unused).unwrap_or(self.ports.len())
    }

    /// `egresses` has one way out for each forwarder.
    pub(crate) fn add_port(
        &mut self,
        status: DeviceStatus,
        options: PortOptions,
        egresses: impl IntoIterator<Item = Egress>,
    ) -> Arc<PortInfo> {
        let number = self.ports.iter().position(Option::is_none).unwrap_or(self.ports.len());
        let info = Arc::new(PortInfo {
            number,
            switch: self.switch_number(&options.switch),
            in_switch: options.for_switch(number),
            tx_limits: Throttle::new(options.tx.frames, options.tx.bits),
            rx_limits: Throttle::new(options.rx.frames, options.rx.bits),
            options,
            status: Arc::new(status),
            counters: Arc::default(),
        });
        self.ports.resize(self.ports.len().max(number + 1), None);
        self.ports[number] = Some(Arc::clone(&info));
        // In this order, since a forwarder may pass an uplink's frames on to an earlier one.
        for (forwarder, egress) in self.forwarders.iter().zip(egresses) {
            let port = Port::new(Arc::clone(&info), egress);
            forwarder.call(|forwarder, _| forwarder.add_port(port));
        }
        info
    }

    /// The port's queues must have stopped.
    pub fn remove_port(&mut self, port: &PortControl) {
        let number = port.info.number;
        for forwarder in self.forwarders.iter() {
            forwarder.call(move |forwarder, _| forwarder.remove_port(number));
        }
        // The next port with this number must not get its frames. One round makes room in the
        // mailboxes, one ships what was waiting, and one unpacks that.
        for forwarder in self.forwarders.iter().cycle().take(3 * self.forwarders.len()) {
            forwarder.call(|forwarder, cx| forwarder.clear_mailboxes(cx.now));
        }
        self.ports[number] = None;
    }
}
