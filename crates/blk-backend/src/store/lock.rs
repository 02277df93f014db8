//! Locks an image in the way that QEMU and its tools look for.
//!
//! Each user takes a shared lock on one byte for each right that it uses, and on another for each
//! that it denies to others. It then checks that nobody has locked the opposite byte. The locks
//! belong to the open file, so they last for as long as any I/O on it does.

use std::fs::File;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::Cause;

const USED: i64 = 100;
const DENIED: i64 = 200;

const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

pub(super) fn take(file: &File, read_only: bool) -> Result<(), Cause> {
    let rights: &[i64] = if read_only { &[READ] } else { &[READ, WRITE, RESIZE] };
    let used = rights.iter().map(|right| (USED + right, DENIED + right));
    let denied = [WRITE, RESIZE].map(|right| (DENIED + right, USED + right));
    let bytes = used.chain(denied);
    // All are set before any is checked, so that of two who race, at least one sees the other.
    for (own, _) in bytes.clone() {
        fcntl(file, FcntlArg::F_OFD_SETLK(&one_byte(libc::F_RDLCK, own))).map_err(explain)?;
    }
    for (_, opposite) in bytes {
        let mut found = one_byte(libc::F_WRLCK, opposite);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).map_err(explain)?;
        if i32::from(found.l_type) != libc::F_UNLCK {
            return Err(Cause::InUse);
        }
    }
    Ok(())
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
