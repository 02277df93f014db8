//! The images that disks are measured on.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gangway_rig::{Daemon, LoopDevice, Mount, random_bytes};
use tempfile::TempDir;

use crate::Bench;

pub const IMAGE_LEN: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Store {
    Null,
    Tmpfs,
    Cached,
    Direct,
    /// Direct I/O on ext4, on a loop device in memory.
    Loop,
}

impl Store {
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Direct | Self::Loop)
    }

    /// The daemon's flag for a disk on the image, with a space after it.
    pub fn flag(self, name: &str) -> String {
        let keys = match self {
            Self::Null => "null=1G",
            Self::Direct | Self::Loop => "path=disk.img,lock=off,direct=on",
            Self::Tmpfs | Self::Cached => "path=disk.img,lock=off,direct=off",
        };
        format!("--blk socket={name}.sock,{keys} ")
    }
}

pub struct TestImage {
    pub store: Store,
    directory: TempDir,
    _mount: Option<(Mount, LoopDevice)>,
}

pub struct Served {
    pub daemon: Daemon,
    _branch: TempDir,
}

impl TestImage {
    pub fn new(store: Store) -> Self {
        let mount = (store == Store::Loop).then(|| {
            let memory = tempfile::NamedTempFile::new_in("/dev/shm").expect("no room");
            memory.as_file().set_len(8 * IMAGE_LEN as u64).expect("no room");
            let device = LoopDevice::new(memory.path(), 512);
            (Mount::ext4(&device), device)
        });
        let parent = match &mount {
            Some((mount, _)) => mount.path(""),
            None => if store == Store::Tmpfs { "/dev/shm" } else { "/var/tmp" }.into(),
        };
        let image = Self {
            store,
            directory: tempfile::tempdir_in(parent).expect("no room"),
            _mount: mount,
        };
        let bytes = random_bytes(1, IMAGE_LEN);
        File::create(image.path())
            .and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()))
            .expect("no room for an image");
        if store.is_direct() {
            image.leave_cache();
        }
        image
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// For one backend among several that are up: a directory of its own, with the same image.
    pub fn branch(&self) -> TempDir {
        let branch = tempfile::tempdir_in(self.directory()).expect("no room");
        fs::hard_link(self.path(), branch.path().join("disk.img")).expect("no room");
        branch
    }

    /// Starts the daemon in a branch.
    pub fn serve(&self, bench: &Bench, devices: &str) -> Served {
        let branch = self.branch();
        Served { daemon: bench.start_daemon(branch.path(), devices), _branch: branch }
    }

    pub fn path(&self) -> PathBuf {
        self.directory().join("disk.img")
    }

    pub fn takes_direct_io(&self) -> bool {
        File::options().read(true).custom_flags(libc::O_DIRECT).open(self.path()).is_ok()
    }

    fn file(&self) -> File {
        File::open(self.path()).expect("the image is there")
    }

    /// Direct writes would have to evict what is cached.
    fn leave_cache(&self) {
        let advice = rustix::fs::Advice::DontNeed;
        rustix::fs::fadvise(self.file(), 0, None, advice).expect("it is a file");
    }

    pub fn assert_holds<'a>(&self, blocks: impl Iterator<Item = (u64, &'a [u8])>) {
        let file = self.file();
        for (offset, block) in blocks.filter(|_| self.store != Store::Null) {
            let mut stored = vec![0; block.len()];
            file.read_exact_at(&mut stored, offset).expect("it is in the image");
            assert!(stored == block, "a request moved the wrong data");
        }
        // The next contender is not to pay for this one's writes.
        file.sync_all().expect("the store works");
        if self.store.is_direct() {
            self.leave_cache();
        }
    }
}
