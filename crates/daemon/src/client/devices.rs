//! The commands that list and change devices.

use std::str::FromStr;

use anyhow::ensure;
use serde_json::Value;

use super::copies::progress;
use super::table::{join, size, table};
use super::{Question, items, pass_warnings_on, text, version};
use crate::config::{self, Changes, Keys, Kind, Values, anchor_paths, is_repeatable, spell_keys};
use crate::control::Request;

pub fn list(question: &Question, name: Option<String>) -> anyhow::Result<()> {
    let row = |device: &Value| {
        let fields = ["name", "kind", "state", "origin", "condition"];
        let mut row: Vec<String> = fields.map(|field| text(&device[field]).into()).into();
        let cause = device["cause"].as_str().or(device["failure"].as_str());
        row.extend([
            size(&device["size"]),
            cause.map(str::to_owned).or_else(|| progress(device)).unwrap_or_else(|| spec(device)),
        ]);
        row
    };
    let header = ["name", "kind", "state", "origin", "condition", "size", "keys or cause"];
    let put_in_words = |reply: &Value| {
        let devices = items(reply, "devices").chain(items(reply, "removed"));
        let warnings = devices.clone().flat_map(|device| {
            let name = text(&device["name"]);
            items(device, "warnings").map(move |it| format!("warning: {name}: {}\n", text(it)))
        });
        join([table(&header, header.len(), devices.map(row)), warnings.collect(), version(reply)])
    };
    question.ask(&Request::List { name }, put_in_words).map(drop)
}

/// As a flag would have it.
fn spec(device: &Value) -> String {
    spell_keys(&serde_json::from_value(device["keys"].clone()).unwrap_or_default())
}

pub fn add(question: &Question, kind: Kind, mut keys: Keys) -> anyhow::Result<()> {
    anchor_paths(&mut keys, &std::env::current_dir()?);
    question
        .ask(&Request::Add { kind, keys }, |device| format!("{} is added\n", text(&device["name"])))
        .map(|device| pass_warnings_on(&device))
}

pub fn remove(
    question: &Question,
    name: String,
    force: bool,
    delete_tap: bool,
) -> anyhow::Result<()> {
    let news = |device: &Value| {
        let proviso = match text(&device["origin"]) {
            "file" => ", until the next reload or restart; take it out of the file too",
            "flag" => ", until the next restart",
            _ => "",
        };
        format!("{} is removed{proviso}\n", text(&device["name"]))
    };
    question.ask(&Request::Remove { name, force, delete_tap }, news).map(drop)
}

pub fn set(
    question: &Question,
    name: String,
    changes: Vec<Keys>,
    unset: Vec<String>,
) -> anyhow::Result<()> {
    let mut keys = Changes::new();
    for (key, Values(mut values)) in changes.into_iter().flatten() {
        if let Some(Some(Values(earlier))) = keys.remove(&key).filter(|_| is_repeatable(&key)) {
            values.splice(..0, earlier);
        }
        keys.insert(key, Some(Values(values)));
    }
    keys.extend(unset.into_iter().map(|key| (key, None)));
    let news = |device: &Value| format!("{} now has {}\n", text(&device["name"]), spec(device));
    question.ask(&Request::Set { name, keys }, news).map(|device| pass_warnings_on(&device))
}

#[derive(Clone, Copy, Default)]
pub struct NewSize {
    size: Option<u64>,
    grow: Option<u64>,
}

impl FromStr for NewSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.strip_prefix('+') {
            Some(growth) => Self { size: None, grow: Some(config::size(growth)?) },
            None => Self { size: Some(config::size(text)?), grow: None },
        })
    }
}

pub fn resize(question: &Question, name: String, new: NewSize) -> anyhow::Result<()> {
    let NewSize { size, grow } = new;
    let news = |disk: &Value| {
        let notice = match disk["notified"].as_bool() {
            Some(true) => "its VMM has been told",
            _ => "no VMM that takes notices is connected, so the next to start will see that",
        };
        format!("{} has {} bytes; {notice}\n", text(&disk["name"]), disk["size"])
    };
    question.ask(&Request::Resize { name, size, grow }, news).map(drop)
}

pub fn reload(question: &Question) -> anyhow::Result<()> {
    let news = |reply: &Value| {
        let lists = reply.as_object().into_iter().flat_map(|lists| lists.keys());
        let lists = lists.filter(|&what| what != "warnings");
        let lines = lists.flat_map(|what| {
            items(reply, what).map(move |name| format!("{}: {what}\n", text(name)))
        });
        Some(lines.collect::<String>())
            .filter(|lines| !lines.is_empty())
            .unwrap_or("nothing differs\n".into())
    };
    let reply = question.ask(&Request::Reload, news)?;
    items(&reply, "warnings").for_each(|warning| eprintln!("gangway: warning: {}", text(warning)));
    ensure!(
        items(&reply, "failed").count() == 0,
        "the file is loaded, but not every device runs: `gangway list` says why"
    );
    Ok(())
}
