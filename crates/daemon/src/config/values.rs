//! Reads the values of keys.

use std::fmt::Display;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use humantime::{format_duration, parse_duration};
use nix::unistd::{Group, User};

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
    const FORM: &str = "expected a size like 4096, 64K, 1.5G or 2TiB";
    let (number, unit) = split_unit(text);
    let shift = match unit.as_str() {
        "" => 0,
        "k" | "kib" => 10,
        "m" | "mib" => 20,
        "g" | "gib" => 30,
        "t" | "tib" => 40,
        "kb" | "mb" | "gb" | "tb" => {
            return Err("that unit can mean two things: write K, M, G or T, for powers of 1024");
        }
        _ => return Err(FORM),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = u128::from([whole, fraction].concat().parse::<u64>().map_err(|_| FORM)?) << shift;
    let scale = u128::from(10_u64.checked_pow(fraction.len() as u32).ok_or(FORM)?);
    if scaled == 0 || scaled % (512 * scale) != 0 {
        return Err("expected a multiple of 512 bytes, like 4096, 64K or 1G");
    }
    (scaled / scale).try_into().map_err(|_| FORM)
}

/// A size, with or without `/s`.
pub fn byte_rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let bytes = size(text.strip_suffix("/s").unwrap_or(text))?;
    Ok(NonZeroU64::new(bytes).expect("no size is zero"))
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
        assert_eq!(
            ["1.5G", "0.25 KiB", ".5k"].map(size).map(Result::ok),
            [Some(3 << 29), None, Some(512)]
        );
        assert_eq!(byte_rate("100M/s").map(NonZeroU64::get), Ok(100 << 20));
        for (bad, hint) in [
            ("0", "512"),
            ("513", "512"),
            ("0.1G", "512"),
            ("1GB", "powers of 1024"),
            ("100MB/s", "powers of 1024"),
            ("G", "a size like"),
            ("1.2.3G", "a size like"),
            ("-512", "a size like"),
            ("99999999999T", "a size like"),
        ] {
            assert!(byte_rate(bad).unwrap_err().contains(hint), "{bad}");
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
