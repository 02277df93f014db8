//! An open disk's name, and the files that go by it.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

pub const DEVICES: &str = "/dev/gangway";
pub const RUN: &str = "/run/gangway-guest";
const MAX_LEN: usize = 64;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl FromStr for Name {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        match is_plain && (1..=MAX_LEN).contains(&text.len()) {
            true => Ok(Self(text.into())),
            false => Err(io::Error::other(format!(
                "a name has up to {MAX_LEN} letters, digits, - and _"
            ))),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Name {
    /// Of the open disks.
    pub fn all() -> io::Result<Vec<Self>> {
        if !Path::new(RUN).exists() {
            return Ok(Vec::new());
        }
        let name =
            |file: fs::DirEntry| file.file_name().to_str()?.strip_suffix(".sock")?.parse().ok();
        let mut names: Vec<_> = fs::read_dir(RUN)?.flatten().filter_map(name).collect();
        names.sort();
        Ok(names)
    }

    pub fn device(&self) -> PathBuf {
        Path::new(DEVICES).join(&self.0)
    }

    /// Its server answers `status` and `close` there.
    pub fn socket(&self) -> PathBuf {
        Path::new(RUN).join(format!("{self}.sock"))
    }

    /// Holds the number of its ublk device, which outlasts a server that dies.
    pub fn number(&self) -> PathBuf {
        Path::new(RUN).join(format!("{self}.number"))
    }

    /// Some of its files may not have been made yet.
    pub fn release(&self) {
        [self.device(), self.number(), self.socket()].iter().for_each(|it| _ = fs::remove_file(it));
    }
}
