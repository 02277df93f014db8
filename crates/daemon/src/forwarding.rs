//! The forwarding note on an image that has moved, which keeps it from being served again.
//!
//! A note has two fields with a NUL between them: its version, which is `1`, and the new path. It is an
//! extended attribute of the old file or, where that cannot be, a file beside the state file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use sha2::{Digest, Sha256};

use crate::config::{Device, Settings};

const ATTRIBUTE: &str = "user.gangway.moved";
const VERSION: &[u8] = b"1\0";
const MAX_LEN: usize = 8 << 10;

/// Each method may block.
#[derive(Clone)]
pub struct Forwarding {
    state_file: Option<PathBuf>,
}

impl Forwarding {
    pub fn new(settings: &Settings) -> Self {
        Self { state_file: settings.state_file() }
    }

    /// Where the image has gone, and the command that removes its note.
    pub fn read(&self, image: &Path) -> Option<(PathBuf, String)> {
        let in_attribute = || {
            let mut note = vec![0; MAX_LEN];
            let len = fgetxattr(open(image).ok()?, ATTRIBUTE, &mut note[..]).ok()?;
            Some((note[..len].to_vec(), format!("setfattr -x {ATTRIBUTE} {}", quote(image))))
        };
        let in_file = || {
            let file = self.file_for(image)?;
            Some((fs::read(&file).ok()?, format!("rm {}", quote(&file))))
        };
        let (note, cure) = in_attribute().or_else(in_file)?;
        Some((OsStr::from_bytes(note.strip_prefix(VERSION).unwrap_or(&note)).into(), cure))
    }

    pub fn refuse_if_moved(&self, device: &Device) -> anyhow::Result<()> {
        let Some((path, _)) = device.image() else { return Ok(()) };
        let Some((new, cure)) = self.read(path) else { return Ok(()) };
        let advice =
            format!("give that as its path or, to serve the old data all the same, run `{cure}`");
        Err(device
            .blame("path", format!("the image {} has moved to {new:?}: {advice}", path.display())))
    }

    /// It is durable on success.
    pub fn write(&self, old: &Path, new: &Path) -> io::Result<()> {
        let note = [VERSION, new.as_os_str().as_bytes()].concat();
        let image = open(old)?;
        if fsetxattr(&image, ATTRIBUTE, &note, XattrFlags::empty()).is_ok() {
            return image.sync_all();
        }
        let path = self.file_for(old).ok_or(io::ErrorKind::Unsupported)?;
        let draft = path.with_extension("new");
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&draft)?;
        file.write_all(&note).and_then(|()| file.sync_all())?;
        fs::rename(draft, &path)?;
        File::open(path.with_file_name("."))?.sync_all()
    }

    pub fn erase(&self, image: &Path) {
        // One that stays makes the disk fail at its next start, with the command to remove it.
        let _ = open(image).map(|file| rustix::fs::fremovexattr(file, ATTRIBUTE));
        let _ = self.file_for(image).map(fs::remove_file);
    }

    fn file_for(&self, image: &Path) -> Option<PathBuf> {
        let digest = Sha256::digest(std::path::absolute(image).ok()?.as_os_str().as_bytes());
        Some(self.state_file.as_ref()?.with_file_name(format!("moved-{digest:.16x}")))
    }
}

fn open(image: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(image)
}

fn quote(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_default();
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}
