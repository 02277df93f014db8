//! A running ring, with its notifiers.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use gangway_poll::signal_eventfd;
use gangway_vring::Queue;
use rustix::io::{ReadWriteFlags, preadv2};

use crate::error::Refusal;
use crate::moderation::Moderator;
use crate::{Condition, DeviceStatus, Trouble};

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
    /// The VMM has taken the queue out of use. Its chains are to be returned, with no other effect.
    pub is_retired: bool,
    pub(crate) index: usize,
    pub(crate) kick: Notifier,
    pub(crate) call: Option<Notifier>,
    pub(crate) error: Option<Notifier>,
    pub(crate) status: Arc<DeviceStatus>,
    pub(crate) moderator: Moderator,
    pub(crate) broken: bool,
    /// The entries that have been published since the last interrupt, if there was one.
    pub(crate) since_interrupt: Option<u32>,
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

    /// Shows the driver the new completions. If its interrupt is held back, call this again by
    /// [`interrupt_due`](Self::interrupt_due).
    #[inline]
    pub fn publish(&mut self, now: Instant) {
        let entries = self.ring.publish();
        if entries > 0 {
            self.since_interrupt = self.since_interrupt.map(|count| count.saturating_add(entries));
            self.moderator.count(now, entries, self.status.interrupt_delay.get());
        }
        if self.moderator.is_holding() {
            self.follow_hold(now, entries);
        } else if entries > 0 && self.ring.wants_interrupt(entries) {
            self.interrupt_or_hold(now, entries);
        }
    }

    #[inline]
    pub fn interrupt_due(&self) -> Option<Instant> {
        self.moderator.deadline()
    }

    /// Whether the driver is still at work on an interrupt. One that has gone a whole lap of the ring
    /// without asking for the next may be polling, and so gives no sign.
    pub fn is_driver_behind(&self) -> bool {
        self.since_interrupt.is_some_and(|entries| entries < self.ring.size())
            && !self.moderator.is_holding()
            && !self.ring.awaits_next()
    }

    fn interrupt_or_hold(&mut self, now: Instant, entries: u32) {
        match self.moderator.begin(now, self.status.interrupt_delay.get(), self.ring.taken()) {
            true => self.follow_hold(now, entries),
            false => self.interrupt(),
        }
    }

    fn follow_hold(&mut self, now: Instant, entries: u32) {
        let is_wanted = |held| self.ring.wants_interrupt(held);
        if self.moderator.follow(now, entries, self.ring.taken(), is_wanted) {
            self.interrupt();
        }
    }

    /// Publishes, and holds nothing back.
    pub(crate) fn finish(&mut self) {
        let entries = self.ring.publish().saturating_add(self.moderator.release());
        if self.ring.wants_interrupt(entries) {
            self.interrupt();
        }
    }

    fn interrupt(&mut self) {
        self.since_interrupt = Some(0);
        if let Some(call) = &self.call {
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
        let cause = format_args!("queue {} stopped: {cause}", self.index);
        self.status.report(Some(self.index), Trouble::new(Condition::QueueStopped, cause));
        self.status.ring_errors.add(1);
        if let Some(error) = &self.error {
            error.signal();
        }
    }
}
