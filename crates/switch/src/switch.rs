//! The ports of one switch, and its address table.

use std::time::Instant;

use gangway_packet::Offload;

use crate::filter::{self, Checked};
use crate::mac_table::{MacTable, Sighting, Station};
use crate::port::{Addresses, Port};
use crate::refusal::Refusal;
use crate::route::{Exit, Reach, Route};

#[derive(Default)]
pub struct Switch {
    /// Sorted by number.
    ports: Vec<Port>,
    macs: MacTable,
}

impl Switch {
    pub fn add(&mut self, port: Port) {
        match port.addresses {
            Addresses::Fixed(_) => self.claim_addresses(&port),
            Addresses::Learned { most, age } => self.macs.allow(port.number, most, age),
        }
        let position = self.ports.partition_point(|other| other.number < port.number);
        self.ports.insert(position, port);
    }

    pub fn remove(&mut self, number: usize) {
        if let Some(position) = self.position(number) {
            let port = self.ports.remove(position);
            self.release_addresses(&port);
            self.macs.disallow(number);
        }
    }

    /// Replaces the port with that number. It keeps its addresses, unless those or its VLAN change.
    pub fn change(&mut self, port: Port) {
        match self.position(port.number).map(|position| &mut self.ports[position]) {
            Some(old) if old.addresses == port.addresses && old.vlan == port.vlan => *old = port,
            _ => {
                self.remove(port.number);
                self.add(port);
            }
        }
    }

    /// The port's guest runs elsewhere, so its addresses may turn up behind any port.
    pub fn release_addresses(&mut self, port: &Port) {
        match port.fixed_addresses() {
            Some(all) => all.iter().for_each(|&address| self.macs.unfix(port.number, address)),
            None => self.forget(port),
        }
    }

    /// Undoes [`release_addresses`](Self::release_addresses).
    pub fn claim_addresses(&mut self, port: &Port) {
        for &address in port.fixed_addresses().unwrap_or_default() {
            self.macs.fix(port.number, address);
        }
    }

    /// Drops the addresses that the port has learned.
    pub fn forget(&mut self, port: &Port) {
        self.macs.forget(port.number);
    }

    /// Takes over the [news](Route::news) of another copy of this switch.
    pub fn learn(&mut self, station: Station, port: usize, now: Instant) {
        if !self.macs.follow(station.address, port) {
            self.macs.learn(station, port, now);
        }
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
        offload: &Offload,
        now: Instant,
    ) -> Result<Route, Refusal> {
        let Checked { source, destination, is_tagged } = filter::check(from, head, offload)?;
        let news = match &from.addresses {
            _ if from.is_wired => None,
            // The first is the port's alone.
            Addresses::Fixed(own) if own.first() == Some(&source.address) => None,
            Addresses::Fixed(_) => self.macs.follow(source.address, from.number).then_some(source),
            Addresses::Learned { .. } => match self.macs.learn(source, from.number, now) {
                Sighting::Forbidden => return Err(Refusal::Spoofed),
                Sighting::Familiar => None,
                Sighting::News => Some(source),
            },
        };
        let reach = match from.is_wired || destination.address.is_group() {
            true => Reach::All,
            false => self.macs.find(destination, now).map_or(Reach::Unknown, Reach::One),
        };
        // One with news is dropped at its exit instead, so that the news gets out.
        if let (true, Reach::One(to)) = (from.is_isolated, reach)
            && to != from.number
            && self.port(to).is_some_and(|to| to.is_isolated)
            && news.is_none()
        {
            return Err(Refusal::Isolated);
        }
        Ok(Route {
            news,
            is_tagged,
            from: from.number,
            is_from_access_port: from.vlan.is_some(),
            is_from_isolated_port: from.is_isolated,
            vlan: destination.vlan,
            reach,
            position: 0,
            next_number: 0,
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
            (route.position, route.next_number) = (route.position + 1, candidate.number + 1);
            if let Some(exit) = route.exit_at(candidate) {
                return Some(exit);
            }
        }
    }

    /// Call it before going on with a flood, if ports may have come or gone.
    pub fn resume(&self, route: &mut Route) {
        if route.is_flood() {
            route.position = self.ports.partition_point(|port| port.number < route.next_number);
        }
    }

    #[inline]
    fn port(&self, number: usize) -> Option<&Port> {
        Some(&self.ports[self.position(number)?])
    }

    #[inline]
    fn position(&self, number: usize) -> Option<usize> {
        self.ports.binary_search_by_key(&number, |port| port.number).ok()
    }
}
