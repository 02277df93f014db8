//! One thread's io_uring. It owns every file and buffer for as long as the kernel may use it.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use io_uring::register::Restriction;
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue, types};
use rustix::io::Errno;
use slab::Slab;

use crate::{Call, Start, Transfer};

const SUBMISSION_ENTRIES: u32 = 256;
/// Marks a cancellation. Its outcome shows in the completion of the watch that it ends.
const CANCELLATION: u64 = u64::MAX;

/// No seccomp filter sees what goes through the ring, so the ring itself refuses all that we do
/// not use.
fn restrictions() -> Vec<Restriction> {
    use opcode::{AsyncCancel, Fallocate, Fsync, PollAdd, Read, Readv, UringCmd16, Write, Writev};
    use rustix::io_uring::IoringRegisterOp::{RegisterIowqAff, RegisterIowqMaxWorkers};

    let waiting = [PollAdd::CODE, AsyncCancel::CODE];
    let copying = [Read::CODE, Readv::CODE, Write::CODE, Writev::CODE];
    let others = [Fsync::CODE, Fallocate::CODE, UringCmd16::CODE];
    let operations =
        [&waiting[..], &copying, &others].concat().into_iter().map(Restriction::sqe_op);
    operations
        .chain(
            [RegisterIowqAff, RegisterIowqMaxWorkers].map(|op| Restriction::register_op(op as u8)),
        )
        .chain([Restriction::sqe_flags_allowed(squeue::Flags::ASYNC.bits())])
        .collect()
}

pub(crate) enum Event {
    Readable { owner: usize, tag: u64 },
    Transferred { owner: usize, transfer: Box<Transfer>, result: Result<usize, Errno> },
}

enum Pending {
    Watch { owner: usize, tag: u64, file: Arc<File>, cancelled: bool },
    Transfer { owner: usize, transfer: Box<Transfer> },
}

pub(crate) struct Ring {
    ring: IoUring,
    /// Keyed by the entries' user data. Never dropped whole, since the kernel's use of a buffer can
    /// outlast the ring.
    pending: ManuallyDrop<Slab<Pending>>,
    /// The keys of the watches that are not cancelled, by owner and tag.
    watches: BTreeMap<(usize, u64), usize>,
    /// Entries that found the submission queue full.
    overflow: VecDeque<squeue::Entry>,
}

impl Ring {
    /// Only the calling thread may use the result.
    pub(crate) fn new(completions: u32) -> io::Result<Self> {
        // These flags let a spinning thread see that completions are due without a system call.
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_r_disabled()
            .setup_cqsize(completions)
            .build(SUBMISSION_ENTRIES)?;
        ring.submitter().register_restrictions(&mut restrictions())?;
        ring.submitter().register_enable_rings()?;
        Ok(Self {
            ring,
            pending: ManuallyDrop::default(),
            watches: BTreeMap::new(),
            overflow: VecDeque::new(),
        })
    }

    /// The kernel's helper threads would otherwise inherit the poller's pin, and leave idle CPUs unused.
    pub(crate) fn set_up_helpers(&self, cpus: &[usize]) -> io::Result<()> {
        // One hung disk would take up all of the default four a CPU. Tasks bound their own calls.
        self.ring.submitter().register_iowq_max_workers(&mut [i32::MAX as u32, 0])?;
        // SAFETY: all zeroes is the empty set.
        let mut set: libc::cpu_set_t = unsafe { mem::zeroed() };
        for &cpu in cpus {
            // SAFETY: this sets one bit of `set`, with a bounds check.
            unsafe { libc::CPU_SET(cpu, &mut set) };
        }
        self.ring.submitter().register_iowq_aff(&set)
    }

    pub(crate) fn watch(&mut self, owner: usize, tag: u64, file: Arc<File>) {
        let entry = opcode::PollAdd::new(types::Fd(file.as_raw_fd()), libc::POLLIN as u32)
            .multi(true)
            .build();
        let key = self.pending.insert(Pending::Watch { owner, tag, file, cancelled: false });
        self.watches.insert((owner, tag), key);
        self.push(entry.user_data(key as u64));
    }

    /// Ends one of a task's watches, or all of them.
    pub(crate) fn unwatch(&mut self, task: usize, only: Option<u64>) {
        let tags = (task, only.unwrap_or(0))..=(task, only.unwrap_or(u64::MAX));
        while let Some((&watch, &key)) = self.watches.range(tags.clone()).next() {
            self.watches.remove(&watch);
            if let Pending::Watch { cancelled, .. } = &mut self.pending[key] {
                *cancelled = true;
                // Unlike POLL_REMOVE, this cannot lose a race with a wake-up.
                let entry = opcode::AsyncCancel::new(key as u64).build();
                self.overflow.push_back(entry.user_data(CANCELLATION));
            }
        }
    }

    #[inline]
    pub(crate) fn submit(
        &mut self,
        owner: usize,
        mut transfer: Box<Transfer>,
        call: Call,
        start: Start,
    ) {
        let entry = transfer.entry(call, start);
        let key = self.pending.insert(Pending::Transfer { owner, transfer });
        self.push(entry.user_data(key as u64));
    }

    /// Keeps entries in order, so that a cancellation never meets a later user of its key.
    #[inline]
    fn push(&mut self, entry: squeue::Entry) {
        // SAFETY: `pending` owns all that the entry points at, unmoved, until its last completion.
        if !self.overflow.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.overflow.push_back(entry);
        }
    }

    /// Submits new entries and collects completions, entering the kernel only if there is a need.
    /// Waits for a completion, for up to `patience` if there is one.
    #[inline]
    pub(crate) fn exchange(&mut self, patience: Option<Duration>) {
        let sleep = patience != Some(Duration::ZERO);
        let mut queue = self.ring.submission();
        // SAFETY: as in `push`.
        while self.overflow.front().is_some_and(|entry| unsafe { queue.push(entry) }.is_ok()) {
            self.overflow.pop_front();
        }
        let count = queue.len() as u32;
        let due = queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if count == 0 && !due && !sleep {
            return;
        }
        let wanted = u32::from(sleep && self.overflow.is_empty());
        let timeout = patience.filter(|_| sleep).map(types::Timespec::from);
        let arguments = timeout.iter().fold(types::SubmitArgs::new(), types::SubmitArgs::timespec);
        let flags = (EnterFlags::GETEVENTS | EnterFlags::EXT_ARG).bits();
        // SAFETY: the argument is of the type that the flags announce, and outlives the call.
        let entered =
            unsafe { self.ring.submitter().enter(count, wanted, flags, Some(&arguments)) };
        if let Err(error) = entered {
            // The next round tries again. Any other error would be a mistake of ours.
            let passing =
                [libc::EINTR, libc::EAGAIN, libc::EBUSY, libc::ENOMEM, libc::ETIME].map(Some);
            assert!(passing.contains(&error.raw_os_error()), "io_uring_enter: {error}");
        }
    }

    #[inline]
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        loop {
            let completion = self.ring.completion().next()?;
            if let Some(event) = self.interpret(&completion) {
                return Some(event);
            }
        }
    }

    #[inline]
    fn interpret(&mut self, completion: &cqueue::Entry) -> Option<Event> {
        if completion.user_data() == CANCELLATION {
            return None;
        }
        let key = completion.user_data() as usize;
        if cqueue::more(completion.flags()) {
            return match self.pending[key] {
                Pending::Watch { owner, tag, cancelled: false, .. } => {
                    Some(Event::Readable { owner, tag })
                }
                _ => None,
            };
        }
        match self.pending.remove(key) {
            Pending::Transfer { owner, transfer } => {
                let result = usize::try_from(completion.result())
                    .map_err(|_| Errno::from_raw_os_error(-completion.result()));
                Some(Event::Transferred { owner, transfer, result })
            }
            Pending::Watch { cancelled: true, .. } => None,
            // The kernel ends a watch when the completion queue overflows.
            Pending::Watch { owner, tag, file, .. } => {
                self.watches.remove(&(owner, tag));
                if completion.result() >= 0 {
                    self.watch(owner, tag, file);
                }
                Some(Event::Readable { owner, tag })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_refuses_to_open_a_file() {
        let mut ring = Ring::new(256).unwrap();
        ring.push(opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), c"/dev/null".as_ptr()).build());
        ring.exchange(None);
        assert_eq!(ring.ring.completion().next().unwrap().result(), -libc::EACCES);
    }
}
