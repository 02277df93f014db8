//! The results of a run: as text, and as a JSON file and a chart for each group of cases.

mod chart;
mod setting;
mod table;

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use setting::Setting;
pub use table::Table;

use crate::Options;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
struct Outcome {
    name: String,
    /// The first is the one for the chart.
    tables: Vec<Table>,
}

pub struct Report {
    directory: PathBuf,
    setting: Setting,
    outcomes: Vec<Outcome>,
}

impl Report {
    pub fn new(options: &Options) -> Result<Self> {
        let output = &options.output;
        fs::create_dir_all(output).with_context(|| format!("cannot make {}", output.display()))?;
        hand_to_user(output)?;
        let directory = output.canonicalize()?;
        Ok(Self { directory, setting: Setting::of(options), outcomes: Vec::new() })
    }

    /// Writes the files of the case's group at once, so that a run which is cut short loses nothing.
    pub fn add(&mut self, name: &str, tables: Vec<Table>) -> Result<()> {
        self.outcomes.push(Outcome { name: name.into(), tables });
        let group = group_of(name);
        let cases: Vec<_> = self.outcomes.iter().filter(|it| group_of(&it.name) == group).collect();
        let json = json!({ "version": FORMAT_VERSION, "setting": self.setting, "cases": cases });
        let files = [
            ("json", Some(format!("{json:#}\n"))),
            ("svg", chart::draw(&cases, &self.setting.lines())?),
        ];
        for (extension, text) in files.into_iter().filter_map(|(name, text)| Some((name, text?))) {
            let path = self.directory.join(format!("{group}.{extension}"));
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
            hand_to_user(&path)?;
        }
        Ok(())
    }
}

fn group_of(case: &str) -> &str {
    case.split_once(':').map_or(case, |(group, _)| group)
}

/// Under sudo, `cargo clean` could not remove it otherwise.
fn hand_to_user(path: &Path) -> Result<()> {
    let [user, group] = ["SUDO_UID", "SUDO_GID"].map(|name| env::var(name).ok()?.parse().ok());
    Ok(std::os::unix::fs::chown(path, user, group)?)
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.setting.lines().join("\n"))?;
        for Outcome { name, tables } in &self.outcomes {
            writeln!(out, "\n{name} (rounds: {})", tables[0].rounds())?;
            tables.iter().try_for_each(|table| table.fmt(out))?;
        }
        writeln!(out, "\nThe JSON and the charts are in {}", self.directory.display())
    }
}
