//! Signals an eventfd that a VMM controls, and never waits.
//!
//! A write waits if the VMM has filled the counter and cleared O_NONBLOCK, which it can do at any
//! moment. The kernel's own way of signalling cannot wait, and Linux AIO offers it: a request that is
//! done at once names the eventfd as the one to tell.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use libc::{SYS_io_getevents, SYS_io_setup, SYS_io_submit, c_long, c_ulong, syscall};
use rustix::io::Errno;

/// From linux/aio_abi.h.
const IOCB_CMD_POLL: u16 = 5;
const IOCB_FLAG_RESFD: u32 = 1;
type IoEvent = [u64; 4];

const CAPACITY: usize = 128;
/// Other threads may use up the room that one has made.
const ATTEMPTS: usize = 64;

/// One for all threads, since ending a context takes tens of milliseconds.
static CONTEXT: LazyLock<Result<c_ulong, Errno>> = LazyLock::new(|| {
    let mut context: c_ulong = 0;
    // SAFETY: the kernel writes one word through the pointer.
    check(unsafe { syscall(SYS_io_setup, CAPACITY, &raw mut context) }).map(|()| context)
});

pub(crate) fn prepare() -> io::Result<()> {
    Ok(CONTEXT.map(drop)?)
}

/// Adds one to the counter.
pub fn signal_eventfd(mut file: &File) {
    if CONTEXT.and_then(|context| submit(context, file)).is_err() {
        // The kernel is out of memory. Without its interrupt, a guest would hang for good.
        let _ = file.write(&1u64.to_ne_bytes());
    }
}

fn submit(context: c_ulong, file: &File) -> Result<(), Errno> {
    // SAFETY: all zeroes is a valid `iocb`.
    let mut request: libc::iocb = unsafe { std::mem::zeroed() };
    // An eventfd is always ready for one of the two.
    request.aio_lio_opcode = IOCB_CMD_POLL;
    request.aio_buf = (libc::POLLIN | libc::POLLOUT) as u64;
    request.aio_fildes = file.as_raw_fd() as u32;
    request.aio_flags = IOCB_FLAG_RESFD;
    request.aio_resfd = request.aio_fildes;
    let requests = [&raw mut request];
    for _ in 0..ATTEMPTS {
        // SAFETY: the kernel uses the one request only during the call, and a poll has no buffer.
        match check(unsafe { syscall(SYS_io_submit, context, 1usize, requests.as_ptr()) }) {
            Err(Errno::AGAIN) => discard_results(context)?,
            outcome => return outcome,
        }
    }
    Err(Errno::AGAIN)
}

#[cold]
fn discard_results(context: c_ulong) -> Result<(), Errno> {
    let mut results = [IoEvent::default(); CAPACITY];
    let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes at most `CAPACITY` events, and reads the timeout.
    check(unsafe {
        syscall(
            SYS_io_getevents,
            context,
            0usize,
            CAPACITY,
            results.as_mut_ptr(),
            &raw const no_wait,
        )
    })
}

fn check(result: c_long) -> Result<(), Errno> {
    if result < 0 { Err(crate::transfer::last_errno()) } else { Ok(()) }
}
