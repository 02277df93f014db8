//! Which port each address of a switch is behind.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use gangway_packet::MacAddress;

/// The longest that an entry in use goes without being renewed, and a full port without a sweep.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// An address within a VLAN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Station {
    pub(crate) address: MacAddress,
    pub(crate) vlan: u16,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Sighting {
    /// The address is fixed to another port.
    Forbidden,
    Familiar,
    /// The table has changed, and so should the other pollers' copies.
    News,
}

struct Entry {
    port: usize,
    renew_at: Instant,
    expires_at: Instant,
}

/// The state of a port that learns addresses.
struct Quota {
    free: usize,
    age: Duration,
    sweep_at: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct MacTable {
    /// These hold in every VLAN. Each has the ports that may use it, and is behind the first.
    fixed: HashMap<MacAddress, Vec<usize>>,
    learned: HashMap<Station, Entry>,
    quotas: HashMap<usize, Quota>,
}

impl MacTable {
    pub(crate) fn fix(&mut self, port: usize, address: MacAddress) {
        let ports = self.fixed.entry(address).or_default();
        if !ports.contains(&port) {
            ports.push(port);
        }
    }

    /// An address that no port has any more is like any other.
    pub(crate) fn unfix(&mut self, port: usize, address: MacAddress) {
        if let Some(ports) = self.fixed.get_mut(&address) {
            ports.retain(|&other| other != port);
            if ports.is_empty() {
                self.fixed.remove(&address);
            }
        }
    }

    /// Notes that a port has used an address that it shares. Returns whether that has moved it.
    pub(crate) fn follow(&mut self, address: MacAddress, port: usize) -> bool {
        let Some(ports) = self.fixed.get_mut(&address) else { return false };
        let position = ports.iter().position(|&other| other == port).filter(|&at| at > 0);
        position.inspect(|&position| ports.swap(0, position)).is_some()
    }

    /// Lets a port learn `count` addresses, each for `age` after its last frame.
    pub(crate) fn allow(&mut self, port: usize, count: usize, age: Duration) {
        self.quotas.insert(port, Quota { free: count, age, sweep_at: None });
    }

    #[inline]
    pub(crate) fn find(&self, station: Station, now: Instant) -> Option<usize> {
        self.fixed.get(&station.address).map(|ports| ports[0]).or_else(|| {
            self.learned
                .get(&station)
                .filter(|entry| now < entry.expires_at)
                .map(|entry| entry.port)
        })
    }

    /// Notes that a port with no fixed address has sent from `station`.
    #[inline]
    pub(crate) fn learn(&mut self, station: Station, port: usize, now: Instant) -> Sighting {
        if self.fixed.contains_key(&station.address) {
            return Sighting::Forbidden;
        }
        match self.learned.get(&station) {
            Some(entry) if entry.port == port && now < entry.renew_at => Sighting::Familiar,
            _ => self.enter(station, port, now),
        }
    }

    /// A port at its cap learns no more, and so pushes out nobody's addresses, not even its own.
    #[cold]
    fn enter(&mut self, station: Station, port: usize, now: Instant) -> Sighting {
        let displaced = self.learned.remove(&station);
        if let Some(quota) = displaced.as_ref().and_then(|old| self.quotas.get_mut(&old.port)) {
            quota.free += 1;
        }
        let Some(quota) = self.quotas.get_mut(&port) else { return Sighting::Forbidden };
        if quota.free == 0 && quota.sweep_at.is_none_or(|at| at <= now) {
            quota.sweep_at = Some(now + UPKEEP_INTERVAL);
            let is_stale = |_: &_, entry: &mut Entry| entry.port == port && entry.expires_at <= now;
            quota.free = self.learned.extract_if(is_stale).count();
        }
        if quota.free == 0 {
            return if displaced.is_some() { Sighting::News } else { Sighting::Familiar };
        }
        quota.free -= 1;
        let renew_at = now + UPKEEP_INTERVAL.min(quota.age / 4);
        self.learned.insert(station, Entry { port, renew_at, expires_at: now + quota.age });
        Sighting::News
    }

    /// The port must have forgotten what it has learned.
    pub(crate) fn disallow(&mut self, port: usize) {
        self.quotas.remove(&port);
    }

    /// Drops what `port` has learned.
    pub(crate) fn forget(&mut self, port: usize) {
        if let Some(quota) = self.quotas.get_mut(&port) {
            quota.free += self.learned.extract_if(|_, entry| entry.port == port).count();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AGE: Duration = Duration::from_secs(300);

    fn station(number: u32) -> Station {
        let [a, b, c, d] = number.to_be_bytes();
        Station { address: MacAddress::new([2, 0, a, b, c, d]), vlan: 0 }
    }

    fn two_ports() -> (MacTable, Instant) {
        let mut table = MacTable::default();
        (0..2).for_each(|port| table.allow(port, 10, AGE));
        (table, Instant::now())
    }

    #[test]
    fn a_flood_of_addresses_is_bounded_and_evicts_nobody() {
        let (mut table, now) = two_ports();
        table.learn(station(0), 0, now);
        for number in 1..100_000 {
            assert_ne!(table.learn(station(number), 1, now), Sighting::Forbidden);
        }
        assert_eq!(table.learned.len(), 11);
        assert_eq!(
            [0, 10, 11].map(|number| table.find(station(number), now)),
            [Some(0), Some(1), None]
        );
        // A station that moves to the full port is at least no longer sought at its old one.
        assert_eq!(table.learn(station(0), 1, now), Sighting::News);
        assert_eq!(table.find(station(0), now), None);
    }

    #[test]
    fn only_silent_addresses_age_and_they_make_room() {
        let (mut table, start) = two_ports();
        (0..10).for_each(|number| _ = table.learn(station(number), 0, start));
        assert_eq!(table.learn(station(0), 0, start), Sighting::Familiar);
        assert_eq!(table.learn(station(0), 0, start + AGE / 2), Sighting::News);
        let later = start + AGE;
        assert_eq!([0, 1].map(|number| table.find(station(number), later)), [Some(0), None]);
        (20..30).for_each(|number| _ = table.learn(station(number), 0, later));
        assert_eq!([28, 29].map(|number| table.find(station(number), later)), [Some(0), None]);
    }
}
