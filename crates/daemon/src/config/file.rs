//! Reads the TOML file into the same keys that flags have.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::ValueEnum;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::device::Place;
use super::fields::Fields;
use super::keys::{Keys, Values, anchor_paths, is_repeatable};
use super::{Device, Kind, Origin, Settings};

#[derive(Default)]
pub struct Config {
    pub settings: Settings,
    pub devices: Vec<Device>,
}

/// Room for some 30,000 devices.
const MAX_MIB: u64 = 8;

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
    /// Where relative paths start.
    directory: PathBuf,
    /// The offset of each line feed.
    line_ends: Vec<usize>,
}

pub fn read(path: &Path) -> anyhow::Result<Config> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_MIB << 20,
        "{}: a configuration file can have at most {MAX_MIB} MiB",
        path.display()
    );
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    let directory = std::path::absolute(path)?.parent().unwrap_or(Path::new("/")).to_owned();
    let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
    let source = Source { path, text: &text, directory, line_ends };
    match text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_damaged) {
        Some(at) => Err(source.blame(at..at, "this is not UTF-8: save the file in that encoding")),
        None => source.parse(),
    }
}

impl Source<'_> {
    fn parse(&self) -> anyhow::Result<Config> {
        let top = DeTable::parse(self.text)
            .map_err(|error| self.blame(error.span().unwrap_or_default(), error.message()))?;
        let (mut settings, mut devices) = (DeTable::new(), Vec::new());
        for (key, value) in top.into_inner() {
            match (Kind::from_str(key.get_ref(), false), value.get_ref()) {
                (Ok(kind), DeValue::Array(tables)) => {
                    for table in tables {
                        devices.push((table.span().start, self.device(kind, table)?));
                    }
                }
                (Ok(_), _) => {
                    return Err(self.blame(key.span(), &format!("write [[{key}]] above each")));
                }
                (Err(_), _) => _ = settings.insert(key, value),
            }
        }
        devices.sort_by_key(|(start, _)| *start);

        let (keys, place) = self.keys(&settings, 0..0);
        let settings = Fields::read(keys, |fields| {
            let settings = Settings::take(fields)?;
            fields.suggest(["blk", "net", "uplink"]);
            fields.finish().map(|()| settings)
        });
        Ok(Config {
            settings: settings.map_err(|mistake| place.blame(mistake.key.as_deref(), &mistake))?,
            devices: devices.into_iter().map(|(_, device)| device).collect(),
        })
    }

    fn device(&self, kind: Kind, value: &Spanned<DeValue<'_>>) -> anyhow::Result<Device> {
        let DeValue::Table(table) = value.get_ref() else {
            return Err(self.blame(value.span(), "expected a table of keys"));
        };
        let (keys, place) = self.keys(table, value.span());
        match Device::new(kind, Origin::File, keys) {
            Ok(device) => Ok(Device { place: Some(place), ..device }),
            Err(mistake) => Err(place.blame(mistake.key.as_deref(), &mistake)),
        }
    }

    fn keys(&self, table: &DeTable<'_>, span: Range<usize>) -> (Keys, Place) {
        let name = |key: &Spanned<_>| format!("{key}");
        let mut keys: Keys = table
            .iter()
            .map(|(key, value)| (name(key), values(key.get_ref(), value.get_ref())))
            .collect();
        anchor_paths(&mut keys, &self.directory);
        let lines_of_keys = table.keys().map(|key| (name(key), self.line(key.span()))).collect();
        (keys, Place { file: self.path.to_owned(), line: self.line(span), lines_of_keys })
    }

    fn line(&self, span: Range<usize>) -> usize {
        1 + self.line_ends.partition_point(|&end| end < span.start)
    }

    fn blame(&self, span: Range<usize>, cause: &str) -> anyhow::Error {
        anyhow!("{}:{}: {cause}", self.path.display(), self.line(span))
    }
}

fn values(key: &str, value: &DeValue<'_>) -> Values {
    Values(match value {
        DeValue::Array(items) if is_repeatable(key) => {
            items.iter().map(|it| spell(key, it.get_ref())).collect()
        }
        _ => vec![spell(key, value)],
    })
}

/// A value as a flag would have it, or nothing if no key takes its type.
fn spell(key: &str, value: &DeValue<'_>) -> String {
    match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(on) => if *on { "on" } else { "off" }.into(),
        DeValue::Integer(number) => match u64::from_str_radix(number.as_str(), number.radix()) {
            Ok(bits) if key == "socket-mode" && number.radix() != 10 => format!("{bits:o}"),
            Ok(number) => number.to_string(),
            Err(_) => number.to_string(),
        },
        DeValue::Float(number) => number.to_string(),
        DeValue::Array(items) if key == "poll-cpus" => {
            items.iter().map(|item| spell("", item.get_ref())).collect::<Vec<_>>().join(",")
        }
        DeValue::Array(_) | DeValue::Table(_) | DeValue::Datetime(_) => String::new(),
    }
}
