//! The control plane's hold on the network: it starts the forwarders, and adds and removes ports.

use std::io;
use std::sync::Arc;

use gangway_poll::{Pool, Throttle};
use gangway_session::DeviceStatus;

use super::port::{Forwarders, Kind, PortControl};
use crate::forward::{Egress, Forwarder, Mailboxes, Port};
use crate::ingress::SoleTaker;
use crate::options::{PortInfo, PortOptions};

/// All switches of a daemon. Each comes to be with its first port.
pub struct Switches {
    pub(crate) forwarders: Forwarders,
    /// By number, with gaps.
    ports: Vec<Option<PortControl>>,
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
        let ports = || self.ports.iter().flatten().map(|port| &port.info);
        let unused =
            || (0..self.ports.len()).find(|&number| ports().all(|port| port.switch != number));
        let existing = ports().find(|port| port.options.switch == name).map(|port| port.switch);
        existing.or_else(unused).unwrap_or(self.ports.len())
    }

    /// `egresses` has one way out for each forwarder. `start` runs once they all know the port.
    pub(super) fn add_port(
        &mut self,
        status: DeviceStatus,
        options: PortOptions,
        egresses: impl IntoIterator<Item = Egress>,
        start: impl FnOnce(&Arc<PortInfo>) -> Kind,
    ) -> PortControl {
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
        self.withdraw_sole_taker(info.switch);
        // In this order, since a forwarder may pass an uplink's frames on to an earlier one.
        for (forwarder, egress) in self.forwarders.iter().zip(egresses) {
            let port = Port::new(Arc::clone(&info), egress);
            forwarder.call(|forwarder, _| forwarder.add_port(port));
        }
        let port =
            PortControl { kind: start(&info), info, forwarders: Arc::clone(&self.forwarders) };
        self.ports.resize(self.ports.len().max(number + 1), None);
        self.ports[number] = Some(port.clone());
        self.appoint_sole_taker(port.info.switch);
        port
    }

    fn members(&self, switch: usize) -> impl Iterator<Item = &PortControl> {
        self.ports.iter().flatten().filter(move |port| port.info.switch == switch)
    }

    /// Call it before the switch's ports change.
    fn withdraw_sole_taker(&self, switch: usize) {
        self.members(switch).filter_map(PortControl::tap).for_each(|tap| tap.set_sole_taker(None));
    }

    /// For a switch of one TAP and one guest. With a VLAN on either, frames change on their way, and
    /// some are not the guest's to see.
    fn appoint_sole_taker(&self, switch: usize) {
        let [first, second] = self.members(switch).collect::<Vec<_>>()[..] else { return };
        for (uplink, guest) in [(first, second), (second, first)] {
            if let (Kind::Tap(tap), Kind::Guest(_)) = (&uplink.kind, &guest.kind)
                && uplink.info.options.vlan.or(guest.info.options.vlan).is_none()
            {
                let (port, mac) = (guest.info.number, guest.info.options.mac);
                tap.set_sole_taker(Some(SoleTaker { port, mac }));
            }
        }
    }

    /// The port's queues must have stopped.
    pub fn remove_port(&mut self, port: &PortControl) {
        let number = port.info.number;
        self.withdraw_sole_taker(port.info.switch);
        for forwarder in self.forwarders.iter() {
            forwarder.call(move |forwarder, _| forwarder.remove_port(number));
        }
        // The next port with this number must not get its frames. One round makes room in the
        // mailboxes, one ships what was waiting, and one unpacks that.
        for forwarder in self.forwarders.iter().cycle().take(3 * self.forwarders.len()) {
            forwarder.call(|forwarder, cx| forwarder.clear_mailboxes(cx.now));
        }
        self.ports[number] = None;
        self.appoint_sole_taker(port.info.switch);
    }
}
