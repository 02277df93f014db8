//! Takes a device's keys apart, and reads their values.

use std::fmt::Display;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use humantime::{format_duration, parse_duration};
use nix::unistd::{Group, User};

use super::keys::{Keys, Values};

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Mistake {
    /// Unless the fault lies in several together.
    pub key: Option<String>,
    cause: String,
}

/// The keys that have not been taken yet.
pub struct Fields {
    left: Keys,
    known: Vec<&'static str>,
    culprit: Option<String>,
}

impl Fields {
    pub fn read<T>(
        keys: Keys,
        take: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<T, Mistake> {
        let mut fields = Self { left: keys, known: Vec::new(), culprit: None };
        take(&mut fields).map_err(|cause| Mistake { key: fields.culprit, cause })
    }

    pub fn take<T: FromStr<Err: Display>>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<T>, String> {
        self.take_with(key, str::parse)
    }

    pub fn take_with<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        Ok(self.take_up_to(1, key, parse)?.pop())
    }

    /// For a key that may be repeated.
    pub fn take_up_to<T, E: Display>(
        &mut self,
        most: usize,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>, String> {
        self.known.push(key);
        let Some(Values(values)) = self.left.remove(key) else { return Ok(Vec::new()) };
        let parse = |(position, value): (usize, &String)| {
            if value.contains(char::is_control) {
                // Values turn up in logs, terminals and metrics.
                Err(format!("{key} has a control character"))
            } else if values[..position].contains(value) {
                Err(format!("{key}={value} is given twice"))
            } else {
                parse(value).map_err(|cause| format!("{key}={value}: {cause}"))
            }
        };
        let outcome = match values.len() {
            count if count > most && most > 1 => {
                Err(format!("{key} can have at most {most} values"))
            }
            count if count == 0 || count > most || values.iter().any(String::is_empty) => {
                Err(format!("{key} needs one value"))
            }
            _ => values.iter().enumerate().map(parse).collect(),
        };
        outcome.inspect_err(|_| self.culprit = Some(key.into()))
    }

    /// Keys that are read elsewhere, and that a misspelling may have meant.
    pub fn suggest(&mut self, keys: impl IntoIterator<Item = &'static str>) {
        self.known.extend(keys);
    }

    /// Refuses any key that nobody asked for.
    pub fn finish(&mut self) -> Result<(), String> {
        let Some((key, _)) = self.left.pop_first() else { return Ok(()) };
        let likeness = |known: &&str| strsim::jaro_winkler(&key.to_lowercase(), known);
        let nearest = self.known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let hint = match nearest.filter(|nearest| likeness(nearest) > 0.8) {
            Some(nearest) => format!("did you mean '{nearest}'?"),
            None => format!("the keys are {}", self.known.join(", ")),
        };
        Err(format!("unknown key '{}'; {hint}", self.culprit.insert(key).escape_debug()))
    }
}

pub fn socket_path(text: &str) -> anyhow::Result<PathBuf> {
    crate::socket::address(Path::new(text)).map(|_| text.into())
}

pub fn user(text: &str) -> Result<u32, &'static str> {
    id(text)
        .or_else(|| Some(User::from_name(text).ok()??.uid.as_raw()))
        .ok_or("there is no such user")
}

pub fn group(text: &str) -> Result<u32, &'static str> {
    id(text)
        .or_else(|| Some(Group::from_name(text).ok()??.gid.as_raw()))
        .ok_or("there is no such group")
}

/// The highest number stands for none.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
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
    (&text[..text.len() - unit.len()], unit.trim_start().to_ascii_lowercase())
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
#[derive(Clone, PartialEq)]
pub struct CpuList(pub Vec<usize>);

impl CpuList {
    pub fn if_online(self) -> Result<Self, String> {
        // Without sysfs, the pollers find out as they start.
        let list = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
        let online = list.trim().parse::<Self>();
        match self.0.iter().find(|cpu| online.as_ref().is_ok_and(|online| !online.0.contains(cpu)))
        {
            Some(cpu) => Err(format!("cannot poll on CPU {cpu}: this host has {}", list.trim())),
            None => Ok(self),
        }
    }
}

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut cpus = Vec::new();
        for part in text.split(',').map(str::trim) {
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
