//! Tells one disk from another, whatever their names and paths. docs/restarts.md gives the rules.

use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gangway_vring::DeviceStamp;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags, XattrFlags};
use sha2::{Digest, Sha256};

/// It goes along when a file is moved to another file system, where the inode does not.
const ATTRIBUTE: &str = "user.gangway.id";
const VERSION: &[u8] = b"1";
/// Room for two paths.
const MAX_ATTRIBUTE_LEN: usize = 10 << 10;

/// Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskId(pub(crate) u64);

impl DiskId {
    fn from_facts(facts: &[u8]) -> Self {
        let digest = Sha256::digest(facts);
        Self(digest[..8].iter().fold(0, |id, &byte| id << 8 | u64::from(byte)).max(1))
    }
}

impl Display for DiskId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

impl FromStr for DiskId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u64::from_str_radix(text, 16).ok().filter(|&id| id != 0 && text.len() == 16);
        id.map(Self).ok_or("expected a disk's ID, of 16 hexadecimal digits")
    }
}

/// An ID, and where the file that had it was.
#[derive(Clone, PartialEq)]
struct Sighting {
    id: DiskId,
    path: PathBuf,
}

pub(crate) struct Identity {
    pub(crate) id: DiskId,
    /// Stands for the path, on a store that offers nothing that is sure to last. Otherwise zero.
    by_path: u64,
    /// The file that this one was copied from.
    original: Option<Sighting>,
}

impl Identity {
    /// All disks without data are alike.
    pub(crate) const NULL: Self = Self { id: DiskId(1), by_path: 0, original: None };

    /// With `may_mark`, notes the ID on the file, if its store allows.
    pub(super) fn of(file: &File, path: &Path, may_mark: bool) -> io::Result<Self> {
        let (id, is_lasting) = identify(file)?;
        let own = Sighting { id, path: std::path::absolute(path)? };
        let noted = read_attribute(file);
        let original = noted.iter().find(|sighting| sighting.id != id).cloned();
        let current: Vec<Sighting> = [own.clone()].into_iter().chain(original.clone()).collect();
        let is_marked = noted == current || may_mark && write_attribute(file, &current).is_ok();
        let by_path = match is_lasting || is_marked {
            true => 0,
            false => DiskId::from_facts(own.path.as_os_str().as_bytes()).0,
        };
        Ok(Self { id, by_path, original })
    }

    /// Notes on a file that it has the data of the disk with that ID, if its store allows.
    pub(crate) fn bequeath(id: DiskId, heir: &File) {
        // With no path, the original counts as gone.
        let _ = write_attribute(heir, &[Sighting { id, path: PathBuf::new() }]);
    }

    pub(crate) fn stamp(&self) -> DeviceStamp {
        [self.id.0, self.by_path]
    }

    /// Whether this is the disk that `stamp` names. It may block.
    pub(crate) fn is(&self, [id, by_path]: DeviceStamp) -> bool {
        id == self.id.0
            || by_path != 0 && by_path == self.by_path
            || self.original.as_ref().is_some_and(|it| it.id.0 == id && it.is_gone())
    }
}

impl Sighting {
    /// A copy whose original is still there is another disk.
    fn is_gone(&self) -> bool {
        let file = rustix::fs::open(&self.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        match file.map_err(io::Error::from).and_then(identify) {
            Ok((id, _)) => id != self.id,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}

/// Also returns whether the ID is sure to be the same at the next look.
fn identify(file: impl AsFd) -> io::Result<(DiskId, bool)> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::BTIME;
    let status = rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, wanted)?;
    let is_device = FileType::from_raw_mode(status.stx_mode.into()) == FileType::BlockDevice;
    let has_birth = status.stx_mask & StatxFlags::BTIME.bits() != 0;
    // Device and inode numbers are reused at once. Sequence numbers and times of birth are not.
    let facts: [u64; 4] = if is_device {
        [0, status.stx_rdev_major.into(), status.stx_rdev_minor.into(), sequence_number(&file)?]
    } else {
        let birth = (status.stx_btime.tv_sec as u64) << 30 | u64::from(status.stx_btime.tv_nsec);
        let file_system = rustix::fs::fstatvfs(&file)?.f_fsid;
        [1, file_system, status.stx_ino, if has_birth { birth } else { 0 }]
    };
    Ok((DiskId::from_facts(facts.map(u64::to_le_bytes).as_flattened()), is_device || has_birth))
}

/// From linux/fs.h.
pub const BLKGETDISKSEQ: rustix::ioctl::Opcode = rustix::ioctl::opcode::read::<u64>(0x12, 128);

/// The kernel gives a new one to each block device that is made, and to each new medium in one.
#[allow(unsafe_code)]
fn sequence_number(device: impl AsFd) -> rustix::io::Result<u64> {
    // SAFETY: on a block device, this request writes one `u64`.
    unsafe { rustix::ioctl::ioctl(device, rustix::ioctl::Getter::<BLKGETDISKSEQ, u64>::new()) }
}

/// The file as it was last served, and then its original. Nothing if there is no valid note.
fn read_attribute(file: &File) -> Vec<Sighting> {
    let mut value = vec![0; MAX_ATTRIBUTE_LEN];
    let len = rustix::fs::fgetxattr(file, ATTRIBUTE, &mut value[..]).unwrap_or(0);
    let fields: Vec<&[u8]> = value[..len].split(|&byte| byte == 0).collect();
    let [VERSION, pairs @ ..] = &fields[..] else { return Vec::new() };
    let parse = |[id, path]: &[&[u8]; 2]| {
        let id = str::from_utf8(id).ok()?.parse().ok()?;
        Some(Sighting { id, path: OsStr::from_bytes(path).into() })
    };
    pairs.as_chunks().0.iter().map_while(parse).collect()
}

fn write_attribute(file: &File, sightings: &[Sighting]) -> rustix::io::Result<()> {
    let mut fields = vec![VERSION.to_vec()];
    for Sighting { id, path } in sightings {
        fields.extend([id.to_string().into_bytes(), path.as_os_str().as_bytes().to_vec()]);
    }
    rustix::fs::fsetxattr(file, ATTRIBUTE, &fields.join(&0), XattrFlags::empty())
}
