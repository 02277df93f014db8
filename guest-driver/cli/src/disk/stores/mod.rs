//! The devices that a sealed disk can be kept on.

mod direct;
mod polled;

use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, ensure};
use gangway_pmd::Address;
use gangway_sealed::{Identity, Store, holds_data, largest_disk};

pub fn open(device: &str) -> anyhow::Result<Box<dyn Store>> {
    let Ok(address) = device.parse();
    let is_socket = std::fs::metadata(device).is_ok_and(|it| it.file_type().is_socket());
    Ok(match address {
        Address::Socket(path) if !is_socket => Box::new(direct::Direct::open(&path)?),
        _ => Box::new(polled::Polled::open(&address)?),
    })
}

/// Also returns a new key for the largest disk that fits.
pub fn open_for_new_disk(device: &str, force: bool) -> anyhow::Result<(Box<dyn Store>, Identity)> {
    let mut store = open(device)?;
    let blocks = largest_disk(store.blocks());
    ensure!(blocks > 0, "it is too small: a sealed disk takes at least 6 MiB");
    let is_used = holds_data(&mut *store).context("cannot read it")?;
    ensure!(force || !is_used, "it holds data, which --force overwrites");
    Ok((store, Identity::random(blocks)))
}

/// Groups blocks into runs with consecutive addresses, and returns where each run is in the list.
fn runs<T>(blocks: &[(u64, T)], longest: usize) -> Vec<std::ops::Range<usize>> {
    let mut start = 0;
    let runs = blocks.chunk_by(|one, next| one.0 + 1 == next.0).flat_map(|run| run.chunks(longest));
    runs.map(|run| {
        start += run.len();
        start - run.len()..start
    })
    .collect()
}
