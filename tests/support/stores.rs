//! Stores that keep the daemon out.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

pub use gangway_rig::{LoopDevice, Mount};
use tempfile::TempDir;

/// A file system whose server never answers, not even a lookup.
pub struct DeadMount {
    directory: TempDir,
    server: Option<File>,
}

impl DeadMount {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let server = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", server.as_raw_fd());
        let (flags, options) = (nix::mount::MsFlags::empty(), Some(options.as_str()));
        nix::mount::mount(Some("dead"), directory.path(), Some("fuse"), flags, options).unwrap();
        Self { directory, server: Some(server) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

impl Drop for DeadMount {
    fn drop(&mut self) {
        self.server = None;
        nix::mount::umount2(self.directory.path(), nix::mount::MntFlags::MNT_DETACH).unwrap();
    }
}

/// Locks all of an image, as cloud-hypervisor does, until the result is dropped.
pub fn lock_image(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    let whole =
        libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    let lock = || nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_OFD_SETLK(&whole)).is_ok();
    gangway_rig::wait_until("the image can be locked", lock);
    file
}
