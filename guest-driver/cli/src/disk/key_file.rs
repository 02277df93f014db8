//! All that a tenant must keep of a sealed disk.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use gangway_sealed::{BLOCK_LEN, Identity};
use gangway_witness::{Address, Client, Credential};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

const VERSION: u32 = 1;
const MAX_LEN: usize = 16 << 10;

pub const LOCAL_WARNING: &str = "with no witness, the host can roll back this whole disk while it is closed, though never a part of it";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "mode")]
enum Mode {
    Local,
    Witnessed { witness: Address, credential: Credential },
}

#[derive(Serialize, Deserialize)]
pub struct KeyFile {
    version: u32,
    #[serde(with = "hex")]
    id: [u8; 16],
    /// In bytes.
    size: u64,
    #[serde(with = "hex")]
    key: [u8; 32],
    #[serde(flatten)]
    mode: Mode,
}

impl Drop for KeyFile {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.key);
    }
}

impl KeyFile {
    pub fn new(identity: &Identity, witness: Option<Address>) -> Self {
        let witnessed = |witness| Mode::Witnessed { witness, credential: Credential::random() };
        Self {
            version: VERSION,
            id: identity.id,
            size: identity.blocks * BLOCK_LEN as u64,
            key: *identity.key,
            mode: witness.map_or(Mode::Local, witnessed),
        }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_LEN + 1));
            File::open(path)?.take(MAX_LEN as u64 + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() <= MAX_LEN, "it is too long for a key file");
            let file: Self = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)?;
            ensure!(
                file.version == VERSION,
                "version {} takes a newer gangway-guest",
                file.version
            );
            Ok(file)
        };
        read().with_context(|| format!("cannot read the key file {path:?}"))
    }

    /// Writes the file once `format` has succeeded, having made sure beforehand that it can.
    pub fn write_after(
        &self,
        path: &Path,
        force: bool,
        format: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let text = Zeroizing::new(serde_json::to_string_pretty(self)? + "\n");
        let failure = || format!("cannot write the key file {path:?}");
        let (mut place, existing) = (std::path::absolute(path)?, fs::metadata(path).ok());
        if let Some(existing) = existing {
            if existing.file_type().is_fifo() || existing.file_type().is_char_device() {
                let mut pipe = File::options().write(true).open(path).with_context(failure)?;
                format()?;
                return pipe.write_all(text.as_bytes()).with_context(failure);
            }
            ensure!(existing.is_file(), "{path:?} is neither a file nor a pipe");
            if existing.len() > 0 && !force {
                bail!("{path:?} exists, and may be the only key to a disk; --force overwrites it");
            }
            place = place.canonicalize()?;
        }
        let directory = place.parent().with_context(failure)?;
        let mut file = NamedTempFile::new_in(directory).with_context(failure)?;
        file.write_all(text.as_bytes())
            .and_then(|()| file.as_file().sync_all())
            .with_context(failure)?;
        format()?;
        file.persist(&place).with_context(failure)?;
        File::open(directory)?.sync_all().with_context(failure)
    }

    pub fn identity(&self) -> Identity {
        Identity { key: self.key.into(), id: self.id, blocks: self.size / BLOCK_LEN as u64 }
    }

    pub fn witness(&self) -> anyhow::Result<Option<Client>> {
        match &self.mode {
            Mode::Local => Ok(None),
            Mode::Witnessed { witness, credential } => Client::new(witness, credential).map(Some),
        }
    }
}
