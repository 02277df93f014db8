//! The syntax of a device's `key=value,...` spec, and of its values.

use std::fmt::Display;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use humantime::{format_duration, parse_duration};

/// The fields of a spec that have not been taken yet.
pub struct Fields {
    left: Vec<(String, String)>,
    known: Vec<&'static str>,
}

impl FromStr for Fields {
    type Err = String;

    /// As for QEMU, two commas stand for one in a value.
    fn from_str(spec: &str) -> Result<Self, String> {
        let mut left: Vec<(String, String)> = Vec::new();
        // No argument can hold a NUL, so it can stand in for the escaped comma.
        for field in spec.replace(",,", "\0").split(',').map(|field| field.replace('\0', ",")) {
            let (key, value) = field
                .split_once('=')
                .filter(|(_, value)| !value.is_empty())
                .ok_or_else(|| format!("expected key=value, not '{field}'"))?;
            if left.iter().any(|(earlier, _)| earlier == key) {
                return Err(format!("{key}= is given twice"));
            }
            left.push((key.to_owned(), value.to_owned()));
        }
        Ok(Self { left, known: Vec::new() })
    }
}

impl Fields {
    pub fn take<T: FromStr<Err: Display>>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<T>, String> {
        self.take_with(key, str::parse)
    }

    pub fn take_with<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        self.known.push(key);
        let Some(position) = self.left.iter().position(|(other, _)| other == key) else {
            return Ok(None);
        };
        let (_, value) = self.left.remove(position);
        parse(&value).map(Some).map_err(|cause| format!("{key}={value}: {cause}"))
    }

    /// Refuses any key that nobody asked for.
    pub fn finish(self) -> Result<(), String> {
        match self.left.first() {
            Some((key, _)) => {
                Err(format!("unknown key '{key}'; the keys are {}", self.known.join(", ")))
            }
            None => Ok(()),
        }
    }
}

pub fn on_off(text: &str) -> Result<bool, &'static str> {
    match text {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err("expected on or off"),
    }
}

pub fn number_in<T: FromStr + PartialOrd + Display>(
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

pub fn duration_in(range: RangeInclusive<Duration>) -> impl Fn(&str) -> Result<Duration, String> {
    move |text| {
        let [least, most] = [*range.start(), *range.end()].map(format_duration);
        let duration = parse_duration(text).ok().filter(|duration| range.contains(duration));
        duration.ok_or_else(|| format!("expected a time from {least} to {most}, with its unit"))
    }
}

/// Bits a second. The unit is required, since other tools mean bytes by a bare number.
pub fn bit_rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let bits = text.to_ascii_lowercase().strip_suffix("bit").and_then(|bits| count(bits).ok());
    bits.ok_or("expected a rate like 500kbit, 100Mbit or 2.5Gbit")
}

/// K, M and G are powers of 1000.
pub fn count(text: &str) -> Result<NonZeroU64, &'static str> {
    let (digits, unit) = split_unit(text);
    let scale = match unit.as_str() {
        "" => Some(1.0),
        "k" => Some(1e3),
        "m" => Some(1e6),
        "g" => Some(1e9),
        _ => None,
    };
    let scaled = digits.parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    let whole = scaled.and_then(|scaled| NonZeroU64::new(scaled.round() as u64));
    whole.ok_or("expected a number above zero, like 5000, 50K or 1.5M")
}

/// The number, and its unit in lower case.
fn split_unit(text: &str) -> (&str, String) {
    let unit = text.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    (&text[..text.len() - unit.len()], unit.to_ascii_lowercase())
}

/// A whole number of sectors, in bytes. K, M, G and T are powers of 1024, with or without `iB`.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let (digits, unit) = split_unit(text);
    let shift = match unit.as_str() {
        "" => Some(0),
        "k" | "kib" => Some(10),
        "m" | "mib" => Some(20),
        "g" | "gib" => Some(30),
        "t" | "tib" => Some(40),
        _ => None,
    };
    let bytes = digits
        .parse::<u64>()
        .ok()
        .zip(shift)
        .and_then(|(count, shift)| count.checked_mul(1 << shift));
    bytes
        .filter(|&bytes| bytes > 0 && bytes % 512 == 0)
        .ok_or("expected a multiple of 512 bytes, like 4096, 64K or 1G")
}

/// A list like `2,4-7`.
#[derive(Clone)]
pub struct CpuList(pub Vec<usize>);

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut cpus = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = first
                .parse::<u16>()
                .ok()
                .zip(last.parse().ok())
                .filter(|(first, last)| first <= last);
            let (first, last) = range.ok_or("expected a list of CPUs like 2,4-7")?;
            cpus.extend((first..=last).map(usize::from));
        }
        cpus.sort_unstable();
        match cpus.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(format!("CPU {} is listed twice", pair[0])),
            None => Ok(Self(cpus)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubled_comma_is_part_of_the_value() {
        let mut fields: Fields = "path=a,,b=c,,,name=x".parse().unwrap();
        assert_eq!(fields.take::<String>("path").unwrap().unwrap(), "a,b=c,");
        assert_eq!(fields.take::<String>("name").unwrap().unwrap(), "x");
        assert_eq!(fields.finish(), Ok(()));
    }

    #[test]
    fn sizes_take_binary_units_in_either_case() {
        assert_eq!(["512", "4k", "1MiB", "2G"].map(size), [512, 4096, 1 << 20, 2 << 30].map(Ok));
        for bad in ["0", "513", "1.5G", "G", "1GB", "-512", "99999999999T"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn rates_take_decimal_units_and_bit_rates_need_theirs() {
        let rates = ["8bit", "500kbit", "2.5Gbit"].map(|text| bit_rate(text).unwrap().get());
        assert_eq!(rates, [8, 500_000, 2_500_000_000]);
        for bad in ["100", "100M", "0bit", "Mbit", "-1bit", "1e3bit", "1.2.3bit", "1Mbps"] {
            assert!(bit_rate(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn cpu_lists_take_ranges() {
        assert_eq!("5,1-3".parse::<CpuList>().unwrap().0, [1, 2, 3, 5]);
        for bad in ["", "3-1", "1,1", "0-2,2", "a"] {
            assert!(bad.parse::<CpuList>().is_err(), "{bad}");
        }
    }
}
