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
use crate::options::{Attachment, Membership, PortInfo, PortOptions};

/// All switches of a daemon. Each comes to be with its first port.
pub struct Switches {
    pub(crate) forwarders: Forwarders,
    guests_so_far: AtomicUsize,
    /// Held while ports change, which waits for nothing but the pollers.
    roster: Mutex<Roster>,
}

#[derive(Default)]
struct Roster {
    /// By their numbers.
    ports: Slab<Membership>,
    switches: Slab<Members>,
    numbers_of_switches: HashMap<Attachment, usize>,
}

/// The ports of one switch, by number.
struct Members {
    name: Attachment,
    ports: BTreeMap<usize, (PortControl, gangway_switch::Port)>,
}

impl Switches {
    pub fn start(pool: &Pool) -> io::Result<Self> {
        let ends = pool.pollers().iter().zip(Mailboxes::mesh(pool.pollers().len())?);
        let forwarders = ends.map(|(poller, mailboxes)| {
            let bell = mailboxes.bell();
            poller.attach(Forwarder::new(mailboxes), bell, None)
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
        let mut roster = self.roster();
        let number = roster.ports.vacant_key();
        let membership = roster.place(number, &options);
        roster.ports.insert(membership.clone());
        let info = Arc::new(PortInfo {
            number,
            tx_limits: Arc::new(Throttle::new(options.tx.frames, options.tx.bits)),
            rx_limits: Throttle::new(options.rx.frames, options.rx.bits),
            status: Arc::new(status),
            counters: Arc::default(),
        });
        roster.switches[membership.switch].withdraw_sole_taker();
        // In this order, since a forwarder may pass an uplink's frames on to an earlier one.
        for (forwarder, egress) in self.forwarders.iter().zip(egresses) {
            let port = Port::new(Arc::clone(&info), membership.clone(), egress);
            forwarder.call(|forwarder, _| forwarder.add_port(port));
        }
        let port =
            PortControl { kind: start(&info), info, forwarders: Arc::clone(&self.forwarders) };
        roster.enter(&port, membership);
        port
    }

    /// Gives a running port other options. It waits for the pollers only if more than rates differ.
    pub fn change_port(&self, port: &PortControl, options: &PortOptions) {
        port.set_rates(options);
        let (mut roster, number) = (self.roster(), port.info.number);
        let (old, new) = (roster.ports[number].clone(), roster.place(number, options));
        if old == new {
            return;
        }
        [old.switch, new.switch]
            .into_iter()
            .for_each(|it| roster.switches[it].withdraw_sole_taker());
        for forwarder in self.forwarders.iter() {
            let new = new.clone();
            forwarder.call(|forwarder, _| forwarder.change_port(new));
        }
        if old.switch != new.switch {
            roster.strike_off(&old);
        }
        roster.enter(port, new);
    }

    /// The port's queues must have stopped.
    pub fn remove_port(&self, port: &PortControl) {
        let (mut roster, number) = (self.roster(), port.info.number);
        let membership = roster.ports.remove(number);
        roster.switches[membership.switch].withdraw_sole_taker();
        for forwarder in self.forwarders.iter() {
            forwarder.call(move |forwarder, _| forwarder.remove_port(number));
        }
        // The next port with this number must not get its frames. One round makes room in the
        // mailboxes, one ships what was waiting, and one unpacks that.
        let rounds = if self.forwarders.len() > 1 { 3 } else { 0 };
        for forwarder in self.forwarders.iter().cycle().take(rounds * self.forwarders.len()) {
            forwarder.call(|forwarder, cx| forwarder.clear_mailboxes(cx.now));
        }
        roster.strike_off(&membership);
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().expect("nothing panics under this lock")
    }
}

impl Roster {
    /// Makes the port's switch, if there is none of that name.
    fn place(&mut self, number: usize, options: &PortOptions) -> Membership {
        let name = &options.attachment;
        let switch = *self.numbers_of_switches.entry(name.clone()).or_insert_with(|| {
            self.switches.insert(Members { name: name.clone(), ports: BTreeMap::new() })
        });
        Membership { switch, port: options.for_switch(number) }
    }

    fn enter(&mut self, port: &PortControl, membership: Membership) {
        let members = &mut self.switches[membership.switch];
        members.ports.insert(port.info.number, (port.clone(), membership.port.clone()));
        members.appoint_sole_taker();
        self.ports[port.info.number] = membership;
    }

    fn strike_off(&mut self, membership: &Membership) {
        let members = &mut self.switches[membership.switch];
        members.ports.remove(&membership.port.number);
        members.appoint_sole_taker();
        if members.ports.is_empty() {
            self.numbers_of_switches.remove(&self.switches.remove(membership.switch).name);
        }
    }
}

impl Members {
    /// The two ports of a switch that has just a TAP and a guest.
    fn tap_and_guest(&self) -> Option<(&TapControl, [&gangway_switch::Port; 2])> {
        let mut ports = self.ports.values();
        let [Some(first), Some(second), None] = [(); 3].map(|()| ports.next()) else { return None };
        [(first, second), (second, first)].into_iter().find_map(|(uplink, guest)| {
            let tap = uplink.0.tap().filter(|_| matches!(guest.0.kind, Kind::Guest(_)))?;
            Some((tap, [&uplink.1, &guest.1]))
        })
    }

    /// Call it before the ports change.
    fn withdraw_sole_taker(&self) {
        self.tap_and_guest().inspect(|(tap, _)| tap.set_sole_taker(None));
    }

    /// With a VLAN on either port, frames change on their way, and some are not the guest's to see.
    fn appoint_sole_taker(&self) {
        if let Some((tap, [uplink, guest])) = self.tap_and_guest()
            && uplink.vlan.or(guest.vlan).is_none()
            && !(uplink.is_isolated && guest.is_isolated)
            && !(uplink.is_down || guest.is_down)
            // All that comes down a wire is its guest's.
            && let macs @ ([] | [_]) =
                guest.fixed_addresses().filter(|_| !guest.is_wired).unwrap_or_default()
        {
            tap.set_sole_taker(Some(SoleTaker { port: guest.number, mac: macs.first().copied() }));
        }
    }
}
