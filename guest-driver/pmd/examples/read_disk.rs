//! Copies a dm-crypt volume's plaintext to standard output.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use gangway_pmd::{Address, Disk, SectorCipher};
use zeroize::Zeroizing;

const STEP: u64 = 1 << 20;

#[derive(Parser)]
struct Flags {
    /// A PCI address, or a vhost-user socket
    device: Address,
    /// The file with the volume key
    key: PathBuf,
    #[arg(long, default_value_t = 512)]
    sector_size: usize,
    /// Where the data begins, in bytes, as `cryptsetup luksDump` shows it
    #[arg(long, default_value_t = 0)]
    offset: u64,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let key = Zeroizing::new(std::fs::read(&flags.key).context("cannot read the key")?);
    let cipher = SectorCipher::new(&key, flags.sector_size, flags.offset)?;
    let mut disk = Disk::open(&flags.device, 1)?.remove(0).with_cipher(cipher)?;
    let (mut buffer, mut output) = (vec![0; STEP as usize], std::io::stdout().lock());
    for offset in (0..disk.size()).step_by(STEP as usize) {
        let data = &mut buffer[..STEP.min(disk.size() - offset) as usize];
        disk.read(offset, data)?;
        output.write_all(data)?;
    }
    Ok(output.flush()?)
}
