//! The daemon under test, in a directory of its own.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use gangway_rig::{Daemon, random_bytes, usable_cpus};
use tempfile::TempDir;

use super::{Neighbour, Stall};

pub const BINARY: &str = env!("CARGO_BIN_EXE_gangway");
pub const FIRST_RELEASE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/tools/gangway-24bf047");
pub const IMAGE_LEN: usize = 8 << 20;
/// A guest that is denied its CPU for a while must not send the daemon to sleep.
pub const ALWAYS_POLL: &str = "--spin 1min";
/// What the daemon logs when its predecessor has left requests unfinished.
pub const REPLAY: &str = "repeats unfinished requests";

/// A daemon in a directory of its own, which holds `disk.img` with the bytes of `image()`.
pub struct Host {
    daemon: Daemon,
    pub directory: TempDir,
    is_meant_to_fail: bool,
    neighbour: Option<Neighbour>,
}

impl Host {
    pub fn start(arguments: &str) -> Self {
        Self::start_in(scratch(), arguments)
    }

    pub fn start_in(directory: TempDir, arguments: &str) -> Self {
        Self {
            daemon: Daemon::start(Path::new(BINARY), directory.path(), arguments),
            directory,
            is_meant_to_fail: false,
            neighbour: None,
        }
    }

    /// Also serves a [`Neighbour`], from now until the end of the test.
    pub fn with_neighbour(arguments: &str) -> Self {
        let directory = scratch();
        let arguments = format!("{arguments} {}", Neighbour::prepare(directory.path()));
        let mut host = Self::start_in(directory, &arguments);
        host.neighbour = Some(Neighbour::start(&host));
        host
    }

    #[track_caller]
    pub fn assert_neighbour_is_served(&self) {
        self.neighbour.as_ref().unwrap().assert_is_served();
    }

    /// Kills the daemon with a request in flight.
    pub fn kill_during(&mut self, stall: Stall<'_>) {
        stall.wait_for_a_call();
        self.process.signal(rustix::process::Signal::KILL);
        // A call on FUSE keeps its process from ending.
        drop(stall);
        self.process.kill();
    }

    /// Stops the daemon, which must fail with `cause`.
    pub fn expect_failure(&mut self, cause: &str) {
        self.is_meant_to_fail = true;
        self.process.terminate();
        assert!(self.process.log().contains(cause));
    }
}

impl Deref for Host {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}

/// Every test also checks that the daemon lived through it, and stops cleanly.
impl Drop for Host {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.neighbour.take().into_iter().for_each(Neighbour::finish);
            let code = self.daemon.process.terminate().code();
            assert_eq!(code, Some(self.is_meant_to_fail.into()), "the daemon's exit");
            assert!(!self.daemon.process.log().contains("panicked"));
        }
    }
}

/// The flag, with a space before it.
pub fn two_pollers() -> String {
    let [first, second, ..] = usable_cpus()[..] else { panic!("this test needs two CPUs") };
    format!(" --poll-cpus {first},{second}")
}

pub fn image() -> Vec<u8> {
    random_bytes(1, IMAGE_LEN)
}

/// On a disk, since /tmp may be tmpfs.
pub fn scratch() -> TempDir {
    scratch_in("/var/tmp")
}

pub fn scratch_in(parent: &str) -> TempDir {
    let directory = tempfile::tempdir_in(parent).unwrap();
    fs::write(directory.path().join("disk.img"), image()).unwrap();
    directory
}
