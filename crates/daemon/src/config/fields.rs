//! Takes a device's keys apart.

use std::fmt::Display;
use std::str::FromStr;

use super::keys::{Keys, NO_SPACES, Values};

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
        let has_spaced_key = |value: &String| value.split(' ').skip(1).any(|it| it.contains('='));
        let is_spaced = keys.values().flat_map(|Values(all)| all).any(has_spaced_key);
        let mut fields = Self { left: keys, known: Vec::new(), culprit: None };
        take(&mut fields).map_err(|cause| Mistake {
            key: fields.culprit,
            cause: if is_spaced { format!("{cause}; {NO_SPACES}") } else { cause },
        })
    }

    /// The keys that have been asked for so far.
    pub fn known(&self) -> &[&'static str] {
        &self.known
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

    /// Other programs mean no limit by zero.
    pub fn take_limit<T>(
        &mut self,
        key: &'static str,
        parse: fn(&str) -> Result<T, &'static str>,
    ) -> Result<Option<T>, String> {
        self.take_with(key, |text| {
            parse(text).map_err(|cause| match text.trim_end_matches(char::is_alphabetic) {
                "0" => format!("for no limit, leave the key out, or give `set` --unset {key}"),
                _ => cause.to_owned(),
            })
        })
    }

    pub fn refuse(&mut self, keys: &[&str], reason: &str) -> Result<(), String> {
        let Some(&key) = keys.iter().find(|&&key| self.left.contains_key(key)) else {
            return Ok(());
        };
        Err(format!("{}= {reason}", self.culprit.insert(key.into())))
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
        Err(unknown_key(self.culprit.insert(key), &self.known))
    }
}

pub fn unknown_key(key: &str, known: &[&str]) -> String {
    let likeness = |known: &&str| strsim::jaro_winkler(&key.to_lowercase(), known);
    let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest.filter(|nearest| likeness(nearest) > 0.8) {
        Some(nearest) => format!("did you mean '{nearest}'?"),
        None => format!("the keys are {}", known.join(", ")),
    };
    format!("unknown key '{}'; {hint}", key.escape_debug())
}
