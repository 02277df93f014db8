//! The file that keeps live changes across a restart.
//!
//! It may share its file system with images, which a guest can fill. So a spare file is kept beside
//! it, and both have room reserved. A change is written over the spare, and the two swap places.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{CWD, FallocateFlags, RenameFlags, fallocate, renameat_with};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Keys, Kind, Origin};

/// Version 2 has keys with several values. A file without any is still written as version 1, so that
/// an earlier release can take over.
const VERSION: u64 = 2;
/// Beyond a file's present length. A device takes about half a KiB.
const RESERVE: u64 = 64 << 10;

/// A device that was added live, or whose keys were changed live.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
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
        let is_known = version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version));
        ensure!(is_known, "it has version {version}, and this release reads up to {VERSION}");
        Ok(serde_json::from_value(file["devices"].take())?)
    };
    load().with_context(|| format!("cannot read the live changes in {}", path.display()))
}

/// After a crash, the file is either the old one or the new one.
pub(super) fn save(path: &Path, devices: &[Saved]) -> anyhow::Result<()> {
    let mut values = devices.iter().flat_map(|it| it.keys.values().chain(it.declared.values()));
    let version = if values.all(|values| values.0.len() == 1) { 1 } else { VERSION };
    let save = || {
        let mut text =
            format!("{:#}\n", json!({ "version": version, "devices": devices })).into_bytes();
        let spare = open_spare(path, text.len() as u64)?;
        // To cut the file short would give up its reserve.
        text.resize(text.len().max(spare.metadata()?.len() as usize), b' ');
        spare.write_all_at(&text, 0)?;
        spare.sync_all()?;
        // There may be no file yet, or a file system that cannot swap.
        renameat_with(CWD, spare_of(path), CWD, path, RenameFlags::EXCHANGE)
            .or_else(|_| fs::rename(spare_of(path), path))?;
        File::open(path.with_file_name("."))?.sync_all()?;
        // The next change finds out for itself if there is no room.
        let _ = open_spare(path, text.len() as u64);
        io::Result::Ok(())
    };
    save().with_context(|| format!("cannot save the change in {}", path.display()))
}

/// Makes both files while there is room, as far as they are missing.
pub(super) fn reserve(path: &Path) -> anyhow::Result<()> {
    match path.metadata() {
        Ok(file) => Ok(open_spare(path, file.len()).map(drop)?),
        Err(error) if error.kind() == ErrorKind::NotFound => save(path, &[]),
        Err(error) => Err(error.into()),
    }
}

fn spare_of(path: &Path) -> PathBuf {
    let mut spare = path.to_owned();
    spare.as_mut_os_string().push("~");
    spare
}

/// It gets room for more than `len` bytes, if there is any to be had.
fn open_spare(path: &Path, len: u64) -> io::Result<File> {
    let (path, mut options) = (spare_of(path), File::options());
    options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    // Whoever else may write the directory could have put a link or a file of their own there.
    let is_ours = |file: &File| {
        let user = rustix::process::geteuid().as_raw();
        file.metadata().is_ok_and(|it| it.is_file() && it.nlink() == 1 && it.uid() == user)
    };
    let spare = match options.open(&path).ok().filter(is_ours) {
        Some(spare) => spare,
        None => {
            let _ = fs::remove_file(&path);
            options.create_new(true).open(&path)?
        }
    };
    let _ = fallocate(&spare, FallocateFlags::KEEP_SIZE, 0, len + RESERVE);
    Ok(spare)
}
