//! The commands for a disk that is open.

use std::fs::{self, File};
use std::io::{self, Write, stdout};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail, ensure};
use gangway_sealed::{BLOCK_LEN, Block};
use libublk::ctrl::UblkCtrl;

use super::name::Name;

/// Returns None if the server has died.
fn ask(name: &Name, request: &str) -> anyhow::Result<Option<String>> {
    let mut server = match UnixStream::connect(name.socket()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => bail!("no such disk is open"),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        other => other.context("cannot reach its server")?,
    };
    writeln!(server, "{request}")?;
    Ok(Some(io::read_to_string(server)?))
}

pub fn status(name: &Name) -> anyhow::Result<()> {
    let died = || "  state: its server has died; close it, and open it again\n".into();
    Ok(write!(stdout(), "{name}\n{}", ask(name, "status")?.unwrap_or_else(died))?)
}

pub fn close(name: &Name) -> anyhow::Result<()> {
    match ask(name, "close")? {
        Some(answer) if answer == "closed" => Ok(()),
        Some(failure) => bail!("{failure}"),
        None => {
            if let Ok(number) = fs::read_to_string(name.number()) {
                // It goes once its last user has let go, which need not be waited for.
                UblkCtrl::new_simple(number.parse::<u16>()?.into())?.del_dev_async()?;
            }
            name.release();
            Ok(())
        }
    }
}

pub fn verify(name: &Name) -> anyhow::Result<()> {
    let device = File::options().read(true).custom_flags(libc::O_DIRECT).open(name.device());
    let device = device.context("cannot open it")?;
    let (mut buffer, size) =
        (vec![Block::ZERO; 256], io::Seek::seek(&mut &device, io::SeekFrom::End(0))?);
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
    let mut bad = 0;
    for start in (0..size).step_by(bytes.len()) {
        let len = bytes.len().min((size - start) as usize);
        if device.read_exact_at(&mut bytes[..len], start).is_err() {
            let offsets = (start..start + len as u64).step_by(BLOCK_LEN);
            bad += offsets
                .filter(|&at| device.read_exact_at(&mut bytes[..BLOCK_LEN], at).is_err())
                .count();
        }
    }
    ensure!(bad == 0, "blocks that cannot be read: {bad}. The kernel's log has the causes");
    Ok(writeln!(stdout(), "{name}: all blocks are intact")?)
}
