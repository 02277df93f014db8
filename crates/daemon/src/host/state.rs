//! The file that keeps live changes across a restart.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Keys, Kind, Origin};

const VERSION: u64 = 1;

/// A device that was added live, or whose keys were changed live.
#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) kind: Kind,
    pub(super) origin: Origin,
    /// The keys before any live change. Changes hold for as long as these do.
    pub(super) declared: Keys,
    pub(super) keys: Keys,
}

pub(super) fn load(path: &Path) -> anyhow::Result<Vec<Saved>> {
    let load = || {
        let mut file: Value = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        let version = &file["version"];
        ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}");
        Ok(serde_json::from_value(file["devices"].take())?)
    };
    load().with_context(|| format!("cannot read the live changes in {}", path.display()))
}

/// After a crash, the file is either the old one or the new one.
pub(super) fn save(path: &Path, devices: &[Saved]) -> anyhow::Result<()> {
    let save = || {
        let mut draft = path.to_owned();
        draft.as_mut_os_string().push("~");
        // One may be left from a crash. A new file follows no link that someone has put there.
        let _ = fs::remove_file(&draft);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(
            format!("{:#}\n", json!({ "version": VERSION, "devices": devices })).as_bytes(),
        )?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    save().with_context(|| format!("cannot save the change in {}", path.display()))
}
