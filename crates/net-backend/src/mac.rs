//! MAC addresses, and which port each one is behind.

use std::fmt;
use std::str::FromStr;

use foldhash::HashMap;

/// A port that shows more addresses than this starts afresh, and pushes out nobody else's.
const MAX_LEARNED_PER_PORT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MacAddress(u64);

impl MacAddress {
    #[inline]
    pub(crate) fn new([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }

    /// Whether a station can have this address: it is neither a group's nor zero.
    #[inline]
    pub(crate) fn is_individual(self) -> bool {
        self.0 & 1 == 0 && self.0 != 0
    }
}

impl FromStr for MacAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let octet = |part: &str| {
            let two_digits = part.len() == 2 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| two_digits)
        };
        let octets: Option<Vec<u8>> = text.split([':', '-']).map(octet).collect();
        let octets = octets.and_then(|octets| octets.try_into().ok());
        let address = Self::new(octets.ok_or("expected an address like 52:54:00:12:34:56")?);
        address.is_individual().then_some(address).ok_or("expected a unicast address")
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, g, ..] = self.0.to_le_bytes();
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}

#[derive(Clone, Copy)]
enum Binding {
    /// The port has this address and no other.
    Fixed,
    /// How many addresses the port has learned since it last started afresh.
    Learning(usize),
}

/// Ports are numbered in the order in which they are added.
#[derive(Default)]
pub(crate) struct MacTable {
    owners: HashMap<MacAddress, usize>,
    ports: Vec<Binding>,
}

impl MacTable {
    pub(crate) fn add_port(&mut self, fixed: Option<MacAddress>) {
        self.owners.extend(fixed.map(|address| (address, self.ports.len())));
        self.ports.push(fixed.map_or(Binding::Learning(0), |_| Binding::Fixed));
    }

    #[inline]
    pub(crate) fn owner(&self, address: MacAddress) -> Option<usize> {
        self.owners.get(&address).copied()
    }

    /// Notes that `port` sent from `address`, and returns whether it may.
    #[inline]
    pub(crate) fn learn(&mut self, address: MacAddress, port: usize) -> bool {
        let owner = self.owner(address);
        owner == Some(port) || self.claim(address, owner, port)
    }

    #[cold]
    fn claim(&mut self, address: MacAddress, owner: Option<usize>, port: usize) -> bool {
        let Binding::Learning(count) = self.ports[port] else { return false };
        if owner.is_some_and(|owner| matches!(self.ports[owner], Binding::Fixed)) {
            return false;
        }
        if count == MAX_LEARNED_PER_PORT {
            self.forget(port);
        }
        self.ports[port] = Binding::Learning(count % MAX_LEARNED_PER_PORT + 1);
        self.owners.insert(address, port);
        true
    }

    /// Drops what `port` has learned.
    pub(crate) fn forget(&mut self, port: usize) {
        if let Binding::Learning(count) = &mut self.ports[port] {
            *count = 0;
            self.owners.retain(|_, owner| *owner != port);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u64) -> MacAddress {
        MacAddress(number << 8 | 2)
    }

    #[test]
    fn a_flood_of_addresses_is_bounded_and_evicts_no_neighbour() {
        let mut table = MacTable::default();
        table.add_port(None);
        table.add_port(None);
        assert!(table.learn(address(0), 0));
        for number in 1..100_000 {
            assert!(table.learn(address(number), 1));
            assert!(table.owners.len() <= MAX_LEARNED_PER_PORT + 1);
        }
        assert_eq!(table.owner(address(0)), Some(0));
        assert_eq!(table.owner(address(99_999)), Some(1));
    }

    #[test]
    fn addresses_parse_in_either_case_and_print_in_one() {
        let parsed: MacAddress = "52-54-00-AB-cd-0F".parse().unwrap();
        assert_eq!(parsed.to_string(), "52:54:00:ab:cd:0f");
        for bad in ["52:54:00:ab:cd", "52:54:00:ab:cd:+f", "01:00:5e:00:00:01", "00:00:00:00:00:00"]
        {
            assert!(bad.parse::<MacAddress>().is_err(), "{bad}");
        }
    }
}
