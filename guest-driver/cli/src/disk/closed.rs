//! The commands for a device that is not open.

use std::io::{Write, stdout};
use std::path::Path;

use anyhow::{Context, bail};
use gangway_sealed::{self as sealed, BLOCK_LEN, Sequences, Witness};
use gangway_witness::{Address, Client};

use super::key_file::{KeyFile, LOCAL_WARNING};
use super::stores;

fn lend(witness: &mut Option<Client>) -> Option<&mut dyn Witness> {
    witness.as_mut().map(|it| it as _)
}

pub fn format(
    device: &str,
    key: &Path,
    witness: Option<Address>,
    force: bool,
) -> anyhow::Result<()> {
    let (store, identity) = stores::open_for_new_disk(device, force)?;
    let file = KeyFile::new(&identity, witness);
    let mut witness = file.witness()?;
    file.write_after(key, force, || Ok(sealed::format(store, &identity, lend(&mut witness))?))?;
    // Standard output may be the key file.
    eprintln!("{device} now holds a sealed disk of {} bytes", identity.blocks * BLOCK_LEN as u64);
    if witness.is_none() {
        eprintln!("note: {LOCAL_WARNING}");
    }
    Ok(())
}

pub fn status(device: &str, key: &Path) -> anyhow::Result<()> {
    let file = KeyFile::read(key)?;
    let (identity, mut witness) = (file.identity(), file.witness()?);
    let found = sealed::sequences(stores::open(device)?, &identity, lend(&mut witness))?;
    let witness = match (witness, found.witness) {
        (None, _) => "none".into(),
        (_, None) => "does not know this disk".into(),
        (_, Some(number)) => format!("at sequence number {number}"),
    };
    let size = identity.blocks * BLOCK_LEN as u64;
    Ok(writeln!(
        stdout(),
        "{device}\n  size: {size}\n  sequence number: {}\n  witness: {witness}",
        found.store
    )?)
}

pub fn verify(device: &str, key: &Path) -> anyhow::Result<()> {
    let file = KeyFile::read(key)?;
    let blocks =
        sealed::verify(stores::open(device)?, &file.identity(), lend(&mut file.witness()?))?;
    Ok(writeln!(stdout(), "{device}: all {blocks} blocks that hold data are intact")?)
}

pub fn restore(device: &str, key: &Path, accepted: Option<u64>) -> anyhow::Result<()> {
    let (file, store) = (KeyFile::read(key)?, stores::open(device)?);
    let mut witness =
        file.witness()?.context("a disk with no witness needs no restore: just open it")?;
    if let Some(accepted) = accepted {
        return Ok(sealed::restore(store, &file.identity(), &mut witness, accepted)?);
    }
    let Sequences { store, witness } =
        sealed::sequences(store, &file.identity(), Some(&mut witness))?;
    let witness = witness.map_or("does not know it".into(), |number| format!("at {number}"));
    bail!(
        "it is at sequence number {store}, and the witness {witness}. \
         If you expect that, and give up all later writes, add --accept {store}"
    )
}
