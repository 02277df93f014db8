//! Loop devices and mounts, which go away with their owners.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempDir};

use crate::{command, run};

pub struct LoopDevice(pub PathBuf);

impl LoopDevice {
    pub fn new(backing: &Path, sector_len: usize) -> Self {
        let arguments = format!("--find --show --sector-size {sector_len}");
        Self(run(command("losetup", &arguments).arg(backing)).into())
    }

    /// On a sparse file that has no name.
    pub fn blank(len: u64, sector_len: usize) -> Self {
        let backing = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
        backing.as_file().set_len(len).unwrap();
        Self::new(backing.path(), sector_len)
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        run(command("losetup", "--detach").arg(&self.0));
    }
}

pub struct Mount(TempDir);

impl Mount {
    pub fn tmpfs(size: &str) -> Self {
        Self::new(&format!("-t tmpfs -o size={size} tmpfs"))
    }

    pub fn ext4(device: &LoopDevice) -> Self {
        run(command("mkfs.ext4", "-q -b 4096 -E lazy_itable_init=0").arg(&device.0));
        Self::new(device.0.to_str().unwrap())
    }

    /// It has reflinks.
    pub fn xfs(device: &LoopDevice) -> Self {
        run(command("mkfs.xfs", "-q").arg(&device.0));
        Self::new(device.0.to_str().unwrap())
    }

    fn new(arguments: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        run(command("mount", arguments).arg(directory.path()));
        Self(directory)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes a file that takes up no room.
    pub fn add_sparse(&self, name: &str, len: u64) -> PathBuf {
        File::create(self.path(name)).unwrap().set_len(len).unwrap();
        self.path(name)
    }

    /// Takes all the room that is left, until the result is dropped.
    pub fn fill(&self) -> NamedTempFile {
        let mut filler = NamedTempFile::new_in(self.0.path()).unwrap();
        while filler.write_all(&[1; 4096]).is_ok() {}
        filler
    }

    /// Every write waits, beyond the reach of any signal, until the result is dropped. Drop that
    /// before any process that may be waiting.
    pub fn freeze(&self) -> Frozen<'_> {
        run(command("fsfreeze", "--freeze").arg(self.0.path()));
        Frozen(self)
    }

    /// Makes a file that has reached the device, and returns its path.
    pub fn add(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.path(name);
        std::fs::write(&path, bytes).unwrap();
        File::open(&path).unwrap().sync_all().unwrap();
        path
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        run(command("umount", "--lazy").arg(self.0.path()));
    }
}

pub struct Frozen<'a>(&'a Mount);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        run(command("fsfreeze", "--unfreeze").arg(self.0.0.path()));
    }
}
