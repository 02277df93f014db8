//! MAC addresses.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MacAddress(u64);

impl MacAddress {
    /// Where frames go that tell the other end of a link to stop sending.
    pub const PAUSE: Self = Self::new([0x01, 0x80, 0xc2, 0, 0, 0x01]);

    #[inline]
    pub const fn new([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }

    pub fn octets(self) -> [u8; 6] {
        let [octets @ .., _, _] = self.0.to_le_bytes();
        octets
    }

    #[inline]
    pub fn is_group(self) -> bool {
        self.0 & 1 != 0
    }

    /// Whether it is one of the sixteen that IEEE 802.1Q reserves for protocols of a single link,
    /// like STP, LACP, 802.1X and LLDP.
    #[inline]
    pub fn is_link_control(self) -> bool {
        matches!(self.octets(), [0x01, 0x80, 0xc2, 0, 0, 0..=0x0f])
    }

    /// Whether a station can have this address: it is neither a group's nor zero.
    #[inline]
    pub fn is_individual(self) -> bool {
        !self.is_group() && self.0 != 0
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
        let [a, b, c, d, e, g] = self.octets();
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
