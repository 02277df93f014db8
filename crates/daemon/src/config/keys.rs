//! A device's keys, as a flag, the file and the control socket all give them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The keys that may be given more than once.
const REPEATABLE: [&str; 4] = ["ip", "mac", "backing", "moved-from"];
const PATHS: [&str; 6] = ["socket", "path", "backing", "netns", "control", "state"];

pub const NO_SPACES: &str = "join the keys with commas, and no spaces";

pub type Keys = BTreeMap<String, Values>;
/// A key without a value goes back to its default.
pub type Changes = BTreeMap<String, Option<Values>>;

/// What a key was given, spelt as in a flag. In JSON it is a string, unless there are several.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Json", into = "Json")]
pub struct Values(pub Vec<String>);

impl Values {
    pub fn one(value: impl ToString) -> Self {
        Self(vec![value.to_string()])
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, or an array of strings")]
enum Json {
    One(String),
    Several(Vec<String>),
}

impl From<Json> for Values {
    fn from(json: Json) -> Self {
        match json {
            Json::One(value) => Self(vec![value]),
            Json::Several(values) => Self(values),
        }
    }
}

impl From<Values> for Json {
    fn from(Values(values): Values) -> Self {
        <[String; 1]>::try_from(values).map_or_else(Self::Several, |[value]| Self::One(value))
    }
}

pub fn is_repeatable(key: &str) -> bool {
    REPEATABLE.contains(&key)
}

/// As for QEMU, two commas stand for one in a value.
pub fn parse_keys(spec: &str) -> Result<Keys, String> {
    let mut keys = Keys::new();
    // No argument can hold a NUL, so it can stand in for the escaped comma.
    for field in spec.replace(",,", "\0").split(',').map(|field| field.replace('\0', ",")) {
        let (key, value) = field
            .split_once('=')
            .filter(|(_, value)| !value.is_empty())
            .ok_or_else(|| match field.trim() {
                "" => format!("expected key=value after each comma; {NO_SPACES}"),
                _ => format!("expected key=value, not '{field}'"),
            })?;
        match keys.entry(key.to_owned()) {
            Entry::Vacant(entry) => _ = entry.insert(Values(vec![value.to_owned()])),
            Entry::Occupied(entry) if is_repeatable(key) => {
                entry.into_mut().0.push(value.to_owned())
            }
            Entry::Occupied(_) => return Err(format!("{key}= is given twice")),
        }
    }
    Ok(keys)
}

/// Undoes [`parse_keys`].
pub fn spell_keys(keys: &Keys) -> String {
    let pairs =
        keys.iter().flat_map(|(key, Values(all))| all.iter().map(move |value| (key, value)));
    pairs
        .map(|(key, value)| format!("{key}={}", value.replace(',', ",,")))
        .collect::<Vec<_>>()
        .join(",")
}

/// Makes the paths among `keys` independent of where they were written.
pub fn anchor_paths(keys: &mut Keys, directory: &Path) {
    let paths = keys.iter_mut().filter(|(key, _)| PATHS.contains(&key.as_str()));
    for path in paths.flat_map(|(_, Values(all))| all).filter(|path| !path.is_empty()) {
        *path = directory.join(&path).to_string_lossy().into_owned();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_doubled_comma_is_part_of_the_value_and_only_a_repeated_key_is_an_array() {
        let spec = "ip=::1,ip=::2,mac=m,path=a,,b=c,,";
        let keys = parse_keys(spec).unwrap();
        assert_eq!(json!(keys), json!({ "ip": ["::1", "::2"], "mac": "m", "path": "a,b=c," }));
        assert_eq!(spell_keys(&keys), spec);
        assert_eq!(json!(serde_json::from_value::<Values>(json!(["one"])).unwrap()), "one");
        assert!(parse_keys("name=a,name=b").is_err());
    }
}
