//! The ports of one switch, and its address table.

use std::time::Instant;

use gangway_packet::Checksum;

use crate::filter::{self, Checked, Refusal};
use crate::mac_table::{MacTable, Sighting, Station};
use crate::port::{Addresses, Port};
use crate::route::{Exit, Reach, Route};

#[derive(Default)]
pub struct Switch {
    /// Sorted by number.
    ports: Vec<Port>,
    macs: MacTable,
}

impl Switch {
    pub fn add(&mut self, port: Port) {
        let position = self.ports.partition_point(|other| other.number < port.number);
        self.ports.insert(position, port);
        match port.addresses {
            Addresses::Fixed(address) => self.macs.fix(port.number, address),
            Addresses::Learned { most, age } => self.macs.allow(port.number, most, age),
        }
    }

    pub fn remove(&mut self, number: usize) {
        if let Ok(position) = self.ports.binary_search_by_key(&number, |port| port.number) {
            let port = self.ports.remove(position);
            self.macs.remove(number, port.fixed_address());
        }
    }

    /// The port's guest runs elsewhere, so its addresses may turn up behind any port.
    pub fn release_addresses(&mut self, port: &Port) {
        match port.fixed_address() {
            Some(address) => self.macs.unfix(address),
            None => self.forget(port),
        }
    }

    /// Undoes [`release_addresses`](Self::release_addresses).
    pub fn claim_addresses(&mut self, port: &Port) {
        if let Some(address) = port.fixed_address() {
            self.macs.fix(port.number, address);
        }
    }

    /// Drops the addresses that the port has learned.
    pub fn forget(&mut self, port: &Port) {
        self.macs.forget(port.number);
    }

    /// Takes over the [news](Route::news) of another copy of this switch.
    pub fn learn(&mut self, station: Station, port: usize, now: Instant) {
        self.macs.learn(station, port, now);
    }

    /// Decides on a frame that has come in at `from`, and learns its source address.
    ///
    /// # Errors
    ///
    /// Gives the reason why the frame must not be forwarded.
    #[inline]
    pub fn route(
        &mut self,
        from: &Port,
        head: &[u8],
        checksum: Checksum,
        now: Instant,
    ) -> Result<Route, Refusal> {
        let Checked { source, destination, is_tagged } = filter::check(from, head, checksum)?;
        let news = match from.addresses {
            Addresses::Fixed(_) => None,
            Addresses::Learned { .. } => match self.macs.learn(source, from.number, now) {
                Sighting::Forbidden => return Err(Refusal::Spoofed),
                Sighting::Familiar => None,
                Sighting::News => Some(source),
            },
        };
        let reach = match destination.address.is_group() {
            true => Reach::All,
            false => self.macs.find(destination, now).map_or(Reach::Unknown, Reach::One),
        };
        Ok(Route {
            news,
            is_tagged,
            from: from.number,
            is_from_access_port: from.vlan.is_some(),
            vlan: destination.vlan,
            reach,
            position: 0,
        })
    }

    /// The next port at which a frame leaves. No iterator, since that would keep the switch borrowed
    /// while the caller delivers.
    #[inline]
    pub fn next_exit(&self, route: &mut Route) -> Option<Exit> {
        loop {
            let candidate = match route.reach {
                Reach::One(_) if route.position > 0 => return None,
                Reach::One(number) => self.port(number)?,
                Reach::Unknown | Reach::All => self.ports.get(route.position)?,
            };
            route.position += 1;
            if let Some(exit) = route.exit_at(candidate) {
                return Some(exit);
            }
        }
    }

    #[inline]
    fn port(&self, number: usize) -> Option<&Port> {
        let position = self.ports.binary_search_by_key(&number, |port| port.number).ok()?;
        Some(&self.ports[position])
    }
}
