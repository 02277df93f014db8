//! One call on a file, together with the memory that the kernel uses for it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use gangway_vring::{GuestBytes, Lease};
use io_uring::{opcode, squeue, types};
use libc::iovec;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

const MAX_SEGMENTS: usize = libc::UIO_MAXIOV as usize;
/// From linux/blkdev.h, since Linux 6.12.
const BLOCK_URING_CMD_DISCARD: u32 = 0x1200;

/// Private memory that direct I/O takes on any store.
#[repr(align(4096))]
pub struct Scratch(pub [u8; Self::LEN]);

impl Scratch {
    pub const LEN: usize = 128 << 10;

    pub fn new() -> Box<Self> {
        Box::new(Self([0; Self::LEN]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The front of the lease: its whole buffers up to `limit` bytes, or that much of the first.
    Guest {
        limit: usize,
    },
    Scratch {
        start: usize,
        end: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read {
        offset: u64,
        into: Memory,
    },
    Write {
        offset: u64,
        from: Memory,
    },
    Allocate {
        offset: u64,
        len: u64,
        mode: FallocateFlags,
    },
    /// Only for a block device, through io_uring.
    Discard {
        offset: u64,
        len: u64,
    },
    Sync,
}

/// Where a call begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// A read or a write that would have to wait to begin fails with EAGAIN.
    OnPoller,
    /// On one of io_uring's threads. This and the next two fail with ECANCELED, and have not begun, if
    /// no thread can be had.
    OnHelper,
    /// Likewise, but together with other calls on this file system. It suits direct I/O.
    InBatch { store: u64 },
    /// Not in io_uring, but on a thread of ours.
    OnThread,
}

/// Stands in for a file, where a call takes more than one system call, or none.
pub trait Proxy: Send + Sync {
    /// `guest` is what [`Memory::Guest`] would mean.
    fn call(&self, call: Call, guest: &Lease) -> Result<usize, Errno>;
}

enum Buffers<'a> {
    Single(iovec),
    Scattered(&'a [iovec]),
}

/// Made once and reused, so that a request allocates nothing.
pub struct Transfer {
    /// For the owner, to tell its transfers apart.
    pub tag: usize,
    pub guest: Lease,
    /// Made on first use.
    scratch: Option<Box<Scratch>>,
    file: Arc<File>,
    /// It takes the file's place. Only for calls that do not go through io_uring.
    proxy: Option<Arc<dyn Proxy>>,
}

impl Transfer {
    pub fn new(file: Arc<File>, tag: usize) -> Box<Self> {
        Box::new(Self { tag, guest: Lease::default(), scratch: None, file, proxy: None })
    }

    #[inline]
    pub fn use_file(&mut self, file: &Arc<File>) {
        if !Arc::ptr_eq(&self.file, file) {
            self.file = Arc::clone(file);
        }
        self.proxy = None;
    }

    pub fn use_proxy(&mut self, proxy: Arc<dyn Proxy>) {
        self.proxy = Some(proxy);
    }

    /// What is left of the lease, and the scratch buffer.
    pub fn both_memories(&mut self) -> (GuestBytes<'_>, &mut [u8]) {
        (self.guest.bytes(), &mut self.scratch.get_or_insert_with(Scratch::new).0)
    }

    /// Whether each buffer of `Memory::Guest { limit }` starts at a multiple of `address`, and is
    /// a multiple of `len` long. Both are powers of two.
    #[inline]
    pub fn guest_is_aligned(&self, limit: usize, address: usize, len: usize) -> bool {
        let fits = |one: &iovec| one.iov_base.addr() & (address - 1) | one.iov_len & (len - 1) == 0;
        match self.guest_buffers(limit) {
            Buffers::Single(one) => fits(&one),
            Buffers::Scattered(all) => all.iter().all(fits),
        }
    }

    #[inline]
    fn guest_buffers(&self, limit: usize) -> Buffers<'_> {
        let (all, mut total) = (self.guest.iovecs(), 0);
        let fitting = all.iter().take(MAX_SEGMENTS).take_while(|segment| {
            total += segment.iov_len;
            total <= limit
        });
        match (fitting.count(), all) {
            (0 | 1, [first, ..]) => {
                Buffers::Single(iovec { iov_len: first.iov_len.min(limit), ..*first })
            }
            (count, _) => Buffers::Scattered(&all[..count]),
        }
    }

    #[inline]
    fn buffers(&mut self, memory: Memory) -> Buffers<'_> {
        match memory {
            Memory::Guest { limit } => self.guest_buffers(limit),
            Memory::Scratch { start, end } => {
                let part = &mut self.both_memories().1[start..end];
                Buffers::Single(iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() })
            }
        }
    }

    /// Makes the call on this thread. A poller does so only for files that never wait for a device.
    #[inline]
    pub fn call_inline(&mut self, call: Call) -> Result<usize, Errno> {
        if let Some(proxy) = &self.proxy {
            return proxy.call(call, &self.guest);
        }
        let fd = self.file.as_raw_fd();
        let count = match call {
            // SAFETY: the buffers are in the lease or the scratch, which outlive the call.
            Call::Read { offset, into } => unsafe {
                match self.buffers(into) {
                    Buffers::Single(one) => libc::pread(fd, one.iov_base, one.iov_len, offset as _),
                    Buffers::Scattered(all) => {
                        libc::preadv(fd, all.as_ptr(), all.len() as _, offset as _)
                    }
                }
            },
            // SAFETY: as for a read.
            Call::Write { offset, from } => unsafe {
                match self.buffers(from) {
                    Buffers::Single(one) => {
                        libc::pwrite(fd, one.iov_base, one.iov_len, offset as _)
                    }
                    Buffers::Scattered(all) => {
                        libc::pwritev(fd, all.as_ptr(), all.len() as _, offset as _)
                    }
                }
            },
            Call::Allocate { offset, len, mode } => {
                return rustix::fs::fallocate(&self.file, mode, offset, len).map(|()| 0);
            }
            Call::Discard { .. } => return Err(Errno::OPNOTSUPP),
            Call::Sync => return rustix::fs::fdatasync(&self.file).map(|()| 0),
        };
        usize::try_from(count).map_err(|_| last_errno())
    }

    /// Reads on this thread as far as the page cache has the bytes, or fails as [`Start::OnPoller`] would.
    #[inline]
    pub fn read_cached(&mut self, offset: u64, into: Memory) -> Result<usize, Errno> {
        let (fd, buffers) = (self.file.as_raw_fd(), self.buffers(into));
        let all = match &buffers {
            Buffers::Single(one) => std::slice::from_ref(one),
            Buffers::Scattered(all) => all,
        };
        // SAFETY: the buffers are in the lease or the scratch, which outlive the call.
        let count = unsafe {
            libc::preadv2(fd, all.as_ptr(), all.len() as _, offset as _, libc::RWF_NOWAIT)
        };
        usize::try_from(count).map_err(|_| last_errno())
    }

    /// The call as an io_uring entry, which is valid until the transfer is next changed.
    #[inline]
    pub(crate) fn entry(&mut self, call: Call, start: Start) -> squeue::Entry {
        let fd = types::Fd(self.file.as_raw_fd());
        let flags = if start == Start::OnPoller { libc::RWF_NOWAIT } else { 0 };
        let entry = match call {
            Call::Read { offset, into } => match self.buffers(into) {
                Buffers::Single(one) => {
                    opcode::Read::new(fd, one.iov_base.cast(), one.iov_len as _)
                        .offset(offset)
                        .rw_flags(flags)
                        .build()
                }
                Buffers::Scattered(all) => opcode::Readv::new(fd, all.as_ptr(), all.len() as _)
                    .offset(offset)
                    .rw_flags(flags)
                    .build(),
            },
            Call::Write { offset, from } => match self.buffers(from) {
                Buffers::Single(one) => {
                    opcode::Write::new(fd, one.iov_base.cast(), one.iov_len as _)
                        .offset(offset)
                        .rw_flags(flags)
                        .build()
                }
                Buffers::Scattered(all) => opcode::Writev::new(fd, all.as_ptr(), all.len() as _)
                    .offset(offset)
                    .rw_flags(flags)
                    .build(),
            },
            Call::Allocate { offset, len, mode } => {
                opcode::Fallocate::new(fd, len).offset(offset).mode(mode.bits() as _).build()
            }
            Call::Discard { offset, len } => {
                let mut arguments = [0; 16];
                arguments[..8].copy_from_slice(&len.to_ne_bytes());
                let command = opcode::UringCmd16::new(fd, BLOCK_URING_CMD_DISCARD);
                command.addr(Some(offset)).cmd(arguments).build()
            }
            Call::Sync => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        };
        if start == Start::OnHelper { entry.flags(squeue::Flags::ASYNC) } else { entry }
    }
}

pub(crate) fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}
