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

use super::error::Cause;

const USED: i64 = 100;
const DENIED: i64 = 200;

const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

/// Beyond QEMU's bytes: the holder is one of us.
const OURS: i64 = 1000;
/// A daemon whose guest has arrived asks for the lock.
const WANTED: i64 = 1001;
/// Each inflight log has one.
const FIRST_FENCE: i64 = 1 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockHolder {
    Gangway,
    Unknown,
}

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

    pub(super) fn is_exclusive(&self) -> bool {
        !self.read_only && !self.files.is_empty()
    }

    /// Fails at once if it is in use.
    pub(super) fn take(&self) -> Result<(), Cause> {
        self.claim(&bytes(self.read_only))?;
        self.files.iter().try_for_each(|file| set(file, libc::F_RDLCK, &[(OURS, OURS)]))
    }

    /// Asks its holder for it, and waits a few seconds.
    pub(super) fn take_over(&self) -> Result<(), Cause> {
        let attempt = || {
            self.files
                .iter()
                .take(1)
                .try_for_each(|it| set(it, libc::F_RDLCK, &[(WANTED, WANTED)]))?;
            self.take()
        };
        let outcome = while_busy(attempt, Cause::is_busy);
        self.unlock(&[(WANTED, WANTED)]);
        outcome
    }

    pub(super) fn is_asked_for(&self) -> bool {
        self.files.first().is_some_and(|file| is_held(file, WANTED).unwrap_or(false))
    }

    /// No I/O may be under way.
    pub(super) fn release(&self) {
        let fence = self.fence.swap(0, Relaxed);
        self.unlock(&[&bytes(self.read_only)[..], &[(OURS, OURS), (fence, fence)]].concat());
    }

    /// Readers share an image, yet a dead daemon's read could still land in a buffer that the guest
    /// has reused. So this waits until nobody else has the image open for the same inflight log.
    pub(super) fn fence(&self, inflight_log: u64) -> Result<(), Cause> {
        let byte = FIRST_FENCE + (inflight_log >> 2) as i64;
        let held = self.fence.load(Relaxed);
        if self.read_only && held != byte {
            while_busy(|| self.claim(&[(byte, byte)]), Cause::is_busy)?;
            self.unlock(&[(held, held)]);
            self.fence.store(byte, Relaxed);
        }
        Ok(())
    }

    fn claim(&self, bytes: &[(i64, i64)]) -> Result<(), Cause> {
        self.try_claim(bytes).inspect_err(|_| self.unlock(bytes))
    }

    fn try_claim(&self, bytes: &[(i64, i64)]) -> Result<(), Cause> {
        let [main, others @ ..] = &self.files[..] else { return Ok(()) };
        // All are set before any is checked, so that of two who race, at least one sees the other.
        set(main, libc::F_RDLCK, bytes)?;
        for &(_, opposite) in bytes {
            if is_held(main, opposite)? {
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

/// Who keeps a user from locking `file`. It takes no lock itself.
pub(super) fn holder(file: &File, read_only: bool) -> Result<Option<LockHolder>, Cause> {
    for (_, opposite) in bytes(read_only) {
        if is_held(file, opposite)? {
            // A lock on the whole file covers our bytes too, and the one before them.
            let is_ours = is_held(file, OURS)? && !is_held(file, OURS - 1)?;
            return Ok(Some(if is_ours { LockHolder::Gangway } else { LockHolder::Unknown }));
        }
    }
    Ok(None)
}

/// A user's bytes, each with its opposite.
fn bytes(read_only: bool) -> Vec<(i64, i64)> {
    let rights: &[i64] = if read_only { &[READ] } else { &[READ, WRITE, RESIZE] };
    let used = rights.iter().map(|right| (USED + right, DENIED + right));
    used.chain([WRITE, RESIZE].map(|right| (DENIED + right, USED + right))).collect()
}

/// By any other open file.
fn is_held(file: &File, byte: i64) -> Result<bool, Cause> {
    let mut found = one_byte(libc::F_WRLCK, byte);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).map_err(explain)?;
    Ok(i32::from(found.l_type) != libc::F_UNLCK)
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
