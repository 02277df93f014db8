//! Locks an image in the way that QEMU and its tools look for.
//!
//! Each user takes a shared lock on one byte for each right that it uses, and on another for each
//! that it denies to others. It then checks that nobody has locked the opposite byte. The locks
//! belong to the open file, so they last for as long as any I/O on it does.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use gangway_session::while_busy;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::Cause;

const USED: i64 = 100;
const DENIED: i64 = 200;

const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

/// Beyond QEMU's bytes, each inflight log has one.
const FIRST_FENCE: i64 = 1 << 10;

pub(super) struct Lock {
    /// Every open file that does I/O on the image.
    files: Vec<Arc<File>>,
    read_only: bool,
    /// The fence that we hold, or zero.
    fence: AtomicI64,
}

impl Lock {
    pub(super) fn new(files: Vec<Arc<File>>, read_only: bool) -> Self {
        Self { files, read_only, fence: 0.into() }
    }

    /// Our bytes, each with its opposite.
    fn bytes(&self) -> Vec<(i64, i64)> {
        let rights: &[i64] = if self.read_only { &[READ] } else { &[READ, WRITE, RESIZE] };
        let used = rights.iter().map(|right| (USED + right, DENIED + right));
        used.chain([WRITE, RESIZE].map(|right| (DENIED + right, USED + right))).collect()
    }

    pub(super) fn take(&self) -> Result<(), Cause> {
        self.claim(&self.bytes())
    }

    pub(super) fn release(&self) {
        self.unlock(&self.bytes());
    }

    /// Readers share an image, yet a dead daemon's read could still land in a buffer that the guest
    /// has reused. So this waits until nobody else has the image open for the same inflight log.
    pub(super) fn fence(&self, inflight_log: u64) -> Result<(), Cause> {
        let byte = FIRST_FENCE + (inflight_log >> 2) as i64;
        let held = self.fence.load(Relaxed);
        if self.read_only && held != byte {
            self.claim(&[(byte, byte)])?;
            self.unlock(&[(held, held)]);
            self.fence.store(byte, Relaxed);
        }
        Ok(())
    }

    fn claim(&self, bytes: &[(i64, i64)]) -> Result<(), Cause> {
        let attempt = || self.try_claim(bytes).inspect_err(|_| self.unlock(bytes));
        while_busy(attempt, |cause| matches!(cause, Cause::InUse))
    }

    fn try_claim(&self, bytes: &[(i64, i64)]) -> Result<(), Cause> {
        let [main, others @ ..] = &self.files[..] else { return Ok(()) };
        // All are set before any is checked, so that of two who race, at least one sees the other.
        set(main, libc::F_RDLCK, bytes)?;
        for &(_, opposite) in bytes {
            let mut found = one_byte(libc::F_WRLCK, opposite);
            fcntl(main, FcntlArg::F_OFD_GETLK(&mut found)).map_err(explain)?;
            if i32::from(found.l_type) != libc::F_UNLCK {
                return Err(Cause::InUse);
            }
        }
        others.iter().try_for_each(|file| set(file, libc::F_RDLCK, bytes))
    }

    fn unlock(&self, bytes: &[(i64, i64)]) {
        // A lock that stays makes its next taker fail, with a clear error.
        self.files.iter().for_each(|file| _ = set(file, libc::F_UNLCK, bytes));
    }
}

fn set(file: &File, kind: i32, bytes: &[(i64, i64)]) -> Result<(), Cause> {
    let set_one =
        |&(own, _): &_| fcntl(file, FcntlArg::F_OFD_SETLK(&one_byte(kind, own))).map(drop);
    bytes.iter().try_for_each(set_one).map_err(explain)
}

fn one_byte(kind: i32, at: i64) -> libc::flock {
    let l_whence = libc::SEEK_SET as i16;
    libc::flock { l_type: kind as i16, l_whence, l_start: at, l_len: 1, l_pid: 0 }
}

fn explain(error: Errno) -> Cause {
    match error {
        // cloud-hypervisor takes an exclusive lock.
        Errno::EAGAIN | Errno::EACCES => Cause::InUse,
        _ => Cause::NoLocks(error.into()),
    }
}
