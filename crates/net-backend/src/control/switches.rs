//! The control plane's hold on the network: it starts the forwarders, and adds and removes ports.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use gangway_poll::{Pool, Throttle};
use gangway_session::DeviceStatus;
use slab::Slab;

use super::port::{Forwarders, Kind, PortControl};
use super::tap::TapControl;
use crate::forward::{Egress, Forwarder, Mailboxes, Port};
use crate::ingress::SoleTaker;
use crate::options::{PortInfo, PortOptions};

/// All switches of a daemon. Each comes to be with its first port.
pub struct Switches {
    pub(crate) forwarders: Forwarders,
    guests_so_far: AtomicUsize,
    /// Held while ports change, which waits for nothing but the pollers.
    roster: Mutex<Roster>,
}

#[derive(Default)]
struct Roster {
    /// The numbers that ports have.
    ports: Slab<()>,
    switches: Slab<Members>,
    numbers_of_switches: HashMap<String, usize>,
}

/// The ports of one switch, by number.
#[derive(Default)]
struct Members {
    ports: BTreeMap<usize, PortControl>,
}

impl Switches {
    pub fn start(pool: &Pool) -> io::Result<Self> {
        let ends = pool.pollers().iter().zip(Mailboxes::mesh(pool.pollers().len())?);
        let forwarders = ends.map(|(poller, mailboxes)| {
            let bell = mailboxes.bell();
            poller.attach(Forwarder::new(mailboxes), Some(bell))
        });
        let forwarders = forwarders.collect();
        Ok(Self { forwarders, guests_so_far: 0.into(), roster: Mutex::default() })
    }

    /// Guests take turns, so that those with one queue pair each spread over the pollers too.
    pub(crate) fn next_first_forwarder(&self) -> usize {
        self.guests_so_far.fetch_add(1, Relaxed) % self.forwarders.len()
    }

    /// `egresses` has one way out for each forwarder. `start` runs once they all know the port.
    pub(super) fn add_port(
        &self,
        status: DeviceStatus,
        options: PortOptions,
        egresses: impl IntoIterator<Item = Egress>,
        start: impl FnOnce(&Arc<PortInfo>) -> Kind,
    ) -> PortControl {
        let Roster { ports, switches, numbers_of_switches } = &mut *self.roster();
        let number = ports.insert(());
        let switch = *numbers_of_switches
            .entry(options.switch.clone())
            .or_insert_with(|| switches.insert(Members::default()));
        let info = Arc::new(PortInfo {
            number,
            switch,
            in_switch: options.for_switch(number),
            tx_limits: Throttle::new(options.tx.frames, options.tx.bits),
            rx_limits: Throttle::new(options.rx.frames, options.rx.bits),
            options,
            status: Arc::new(status),
            counters: Arc::default(),
        });
        let members = &mut switches[switch];
        members.withdraw_sole_taker();
        // In this order, since a forwarder may pass an uplink's frames on to an earlier one.
        for (forwarder, egress) in self.forwarders.iter().zip(egresses) {
            let port = Port::new(Arc::clone(&info), egress);
            forwarder.call(|forwarder, _| forwarder.add_port(port));
        }
        let port =
            PortControl { kind: start(&info), info, forwarders: Arc::clone(&self.forwarders) };
        members.ports.insert(number, port.clone());
        members.appoint_sole_taker();
        port
    }

    /// The port's queues must have stopped.
    pub fn remove_port(&self, port: &PortControl) {
        let Roster { ports, switches, numbers_of_switches } = &mut *self.roster();
        let (number, members) = (port.info.number, &mut switches[port.info.switch]);
        members.withdraw_sole_taker();
        for forwarder in self.forwarders.iter() {
            forwarder.call(move |forwarder, _| forwarder.remove_port(number));
        }
        // The next port with this number must not get its frames. One round makes room in the
        // mailboxes, one ships what was waiting, and one unpacks that.
        let rounds = if self.forwarders.len() > 1 { 3 } else { 0 };
        for forwarder in self.forwarders.iter().cycle().take(rounds * self.forwarders.len()) {
            forwarder.call(|forwarder, cx| forwarder.clear_mailboxes(cx.now));
        }
        ports.remove(number);
        members.ports.remove(&number);
        members.appoint_sole_taker();
        if members.ports.is_empty() {
            switches.remove(port.info.switch);
            numbers_of_switches.remove(&port.info.options.switch);
        }
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().expect("nothing panics under this lock")
    }
}

impl Members {
    /// The two ports of a switch that has just a TAP and a guest.
    fn tap_and_guest(&self) -> Option<(&TapControl, &PortInfo, &PortInfo)> {
        let mut ports = self.ports.values();
        let [Some(first), Some(second), None] = [(); 3].map(|()| ports.next()) else { return None };
        [(first, second), (second, first)].into_iter().find_map(|(uplink, guest)| {
            let tap = uplink.tap().filter(|_| matches!(guest.kind, Kind::Guest(_)))?;
            Some((tap, &*uplink.info, &*guest.info))
        })
    }

    /// Call it before the ports change.
    fn withdraw_sole_taker(&self) {
        self.tap_and_guest().inspect(|(tap, ..)| tap.set_sole_taker(None));
    }

    /// With a VLAN on either port, frames change on their way, and some are not the guest's to see.
    fn appoint_sole_taker(&self) {
        if let Some((tap, uplink, guest)) = self.tap_and_guest()
            && uplink.options.vlan.or(guest.options.vlan).is_none()
        {
            tap.set_sole_taker(Some(SoleTaker { port: guest.number, mac: guest.options.mac }));
        }
    }
}
