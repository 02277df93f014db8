//! One read, write or sync between guest memory and a file, done in bounded steps.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use gangway_vring::{GuestBytes, Lease};
use io_uring::{opcode, squeue, types};
use libc::iovec;

/// The alignment that direct I/O is given, in memory and in the file.
pub const SECTOR_LEN: usize = 512;
/// The kernel copies cached data on the poller's time, so a huge request must not be one call.
const MAX_STEP_LEN: usize = 1 << 20;
const MAX_STEP_SEGMENTS: usize = libc::UIO_MAXIOV as usize;
const BOUNCE_LEN: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// A write that is durable when it completes.
    WriteThrough,
    Sync,
}

impl Operation {
    fn flags(self) -> i32 {
        if self == Self::WriteThrough { libc::RWF_DSYNC } else { 0 }
    }
}

/// Stands in for guest buffers that direct I/O would refuse.
#[repr(align(4096))]
struct Bounce([u8; BOUNCE_LEN]);

enum Step<'a> {
    Single(iovec),
    Scattered(&'a [iovec]),
}

/// Made once and reused, so that a request allocates nothing.
pub struct Transfer {
    /// For the owner, to tell its transfers apart.
    pub tag: usize,
    file: Arc<File>,
    direct: bool,
    operation: Operation,
    offset: u64,
    data: Lease,
    bounce: Option<Box<Bounce>>,
    bouncing: bool,
    /// Success or an errno, once there are no more steps to take.
    outcome: Option<Result<(), i32>>,
}

impl Transfer {
    /// `direct` says that `file` is open with O_DIRECT.
    pub fn new(file: Arc<File>, direct: bool, tag: usize) -> Box<Self> {
        Box::new(Self {
            tag,
            file,
            direct,
            operation: Operation::Sync,
            offset: 0,
            data: Lease::default(),
            bounce: None,
            bouncing: false,
            outcome: None,
        })
    }

    /// Sets up a new request. With direct I/O, the offset and length must be whole sectors.
    #[inline]
    pub fn begin(&mut self, operation: Operation, offset: u64, data: GuestBytes<'_>) {
        self.operation = operation;
        self.offset = offset;
        self.data.hold(data);
        self.outcome = (data.is_empty() && operation != Operation::Sync).then_some(Ok(()));
    }

    /// `None` while there are steps to take. Success means that every byte was transferred.
    #[inline]
    pub fn outcome(&self) -> Option<io::Result<()>> {
        self.outcome.map(|outcome| outcome.map_err(io::Error::from_raw_os_error))
    }

    /// The most bytes that the next step moves.
    #[inline]
    pub fn step_len(&self) -> usize {
        self.data.bytes().len().min(MAX_STEP_LEN)
    }

    /// Takes the next step on this thread. Only for files that never wait for a device.
    #[inline]
    pub fn step_inline(&mut self) {
        let (fd, offset, operation) = (self.file.as_raw_fd(), self.offset as i64, self.operation);
        let flags = operation.flags();
        let step = self.plan();
        // SAFETY: the step points into the lease or the bounce buffer, which outlive the call.
        let result = unsafe {
            match (operation, step) {
                (Operation::Sync, _) => libc::fdatasync(fd) as isize,
                (Operation::Read, Step::Single(one)) => {
                    libc::pread(fd, one.iov_base, one.iov_len, offset)
                }
                (Operation::Read, Step::Scattered(all)) => {
                    libc::preadv(fd, all.as_ptr(), all.len() as i32, offset)
                }
                (_, Step::Single(one)) => libc::pwritev2(fd, &one, 1, offset, flags),
                (_, Step::Scattered(all)) => {
                    libc::pwritev2(fd, all.as_ptr(), all.len() as i32, offset, flags)
                }
            }
        };
        self.record(match result {
            0.. => result as i32,
            _ => -io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO),
        });
    }

    /// The next step as an io_uring entry, which is valid until the transfer is next changed.
    #[inline]
    pub(crate) fn next_entry(&mut self) -> squeue::Entry {
        let (fd, offset, operation) =
            (types::Fd(self.file.as_raw_fd()), self.offset, self.operation);
        let flags = operation.flags();
        match (operation, self.plan()) {
            (Operation::Sync, _) => {
                opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build()
            }
            (Operation::Read, Step::Single(one)) => {
                opcode::Read::new(fd, one.iov_base.cast(), one.iov_len as u32)
                    .offset(offset)
                    .build()
            }
            (Operation::Read, Step::Scattered(all)) => {
                opcode::Readv::new(fd, all.as_ptr(), all.len() as u32).offset(offset).build()
            }
            (_, Step::Single(one)) => {
                opcode::Write::new(fd, one.iov_base.cast(), one.iov_len as u32)
                    .offset(offset)
                    .rw_flags(flags)
                    .build()
            }
            (_, Step::Scattered(all)) => opcode::Writev::new(fd, all.as_ptr(), all.len() as u32)
                .offset(offset)
                .rw_flags(flags)
                .build(),
        }
    }

    #[inline]
    fn plan(&mut self) -> Step<'_> {
        let mut total = 0;
        let fitting = self.data.iovecs().iter().take(MAX_STEP_SEGMENTS).take_while(|segment| {
            total += segment.iov_len;
            total <= MAX_STEP_LEN
        });
        let count = fitting.count().max(1).min(self.data.iovecs().len());
        let segments = &self.data.iovecs()[..count];

        let misaligned = |segment: &iovec| {
            !(segment.iov_base.addr() | segment.iov_len).is_multiple_of(SECTOR_LEN)
        };
        self.bouncing = self.direct && segments.iter().any(misaligned);
        if self.bouncing {
            let bounce =
                &mut self.bounce.get_or_insert_with(|| Box::new(Bounce([0; BOUNCE_LEN]))).0;
            let iov_len = match self.operation {
                Operation::Read => self.data.bytes().len().min(bounce.len()),
                _ => self.data.bytes().read(bounce),
            };
            return Step::Single(iovec { iov_base: bounce.as_mut_ptr().cast(), iov_len });
        }
        match *segments {
            [one] => Step::Single(iovec { iov_len: one.iov_len.min(MAX_STEP_LEN), ..one }),
            _ => Step::Scattered(segments),
        }
    }

    /// Takes in a step's result: a count of bytes, or a negated errno.
    #[inline]
    pub(crate) fn record(&mut self, result: i32) {
        self.outcome = match result {
            _ if result == -libc::EINTR => None,
            ..0 => Some(Err(-result)),
            _ if self.operation == Operation::Sync => Some(Ok(())),
            // The file has shrunk.
            0 => Some(Err(libc::ENODATA)),
            1.. => self.advance(result as usize),
        };
    }

    #[inline]
    fn advance(&mut self, count: usize) -> Option<Result<(), i32>> {
        if self.bouncing
            && self.operation == Operation::Read
            && let Some(bounce) = &self.bounce
        {
            self.data.bytes().write(&bounce.0[..count]);
        }
        if self.data.is_void() {
            return Some(Err(libc::EFAULT));
        }
        self.data.advance(count);
        self.offset += count as u64;
        self.data.iovecs().is_empty().then_some(Ok(()))
    }
}
