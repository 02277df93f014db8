//! A running ring, with its notifiers.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use gangway_poll::signal_eventfd;
use gangway_vring::Queue;
use rustix::io::{ReadWriteFlags, preadv2};

use crate::DeviceStatus;
use crate::error::Refusal;

/// An eventfd from the VMM.
#[derive(Clone)]
pub(crate) struct Notifier(Arc<File>);

impl Notifier {
    /// A poller will use the file, so it must not be one that can keep a caller waiting.
    pub(crate) fn new(file: File) -> Result<Self, Refusal> {
        let kind = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        if kind.as_os_str() != "anon_inode:[eventfd]" {
            return Err(Refusal::NotEventfd);
        }
        Ok(Self(Arc::new(file)))
    }

    pub(crate) fn signal(&self) {
        signal_eventfd(&self.0);
    }

    /// Clears the count of signals, and returns it.
    fn collect(&self) -> u64 {
        const CURRENT_OFFSET: u64 = u64::MAX;
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        let read = preadv2(&*self.0, buffers, CURRENT_OFFSET, ReadWriteFlags::NOWAIT);
        read.map_or(0, |_| u64::from_ne_bytes(count))
    }
}

/// A queue that a device serves. After a fault it stays empty until the VMM sets it up again.
pub struct Virtqueue {
    pub ring: Queue,
    /// Another back end has served this ring before: the guest has seen a restart or a migration.
    pub is_inherited: bool,
    pub(crate) index: usize,
    pub(crate) kick: Notifier,
    pub(crate) call: Option<Notifier>,
    pub(crate) error: Option<Notifier>,
    pub(crate) status: Arc<DeviceStatus>,
    pub(crate) broken: bool,
}

impl Virtqueue {
    pub fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// The file to watch. Call [`count_kicks`](Self::count_kicks) when it becomes readable.
    pub fn kick_file(&self) -> Arc<File> {
        Arc::clone(&self.kick.0)
    }

    pub fn count_kicks(&self) {
        self.status.kicks.add(self.kick.collect());
    }

    /// Adds up to `limit` chains to the ring's window, and returns how many.
    #[inline]
    pub fn fill(&mut self, limit: usize) -> usize {
        if self.broken {
            return 0;
        }
        self.ring.fill(limit).unwrap_or_else(|error| {
            self.fail(error);
            0
        })
    }

    /// Shows the driver the new completions, with an interrupt if it wants one.
    #[inline]
    pub fn publish(&mut self) {
        if self.ring.publish()
            && let Some(call) = &self.call
        {
            self.status.interrupts.add(1);
            call.signal();
        }
    }

    /// Asks for a kick, and returns whether it is safe to wait for that.
    #[must_use]
    pub fn park(&mut self) -> bool {
        self.broken || self.ring.request_kick()
    }

    pub fn unpark(&mut self) {
        self.ring.suppress_kicks();
    }

    /// Stops this queue, and tells the operator and the VMM.
    #[cold]
    pub fn fail(&mut self, cause: impl Display) {
        self.broken = true;
        self.status.warn(format_args!("queue {} stopped: {cause}", self.index));
        self.status.ring_errors.add(1);
        if let Some(error) = &self.error {
            error.signal();
        }
    }
}
