//! Where a poller's calls go: into its own io_uring, to a submitter, or to a caller.

use std::fs::File;
use std::io;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use crate::callers::Callers;
use crate::doorbell::Doorbell;
use crate::ring::{Event, Ring};
use crate::submitters::Submitters;
use crate::{Call, Start, Transfer};

const COMPLETIONS: u32 = 4096;

pub(crate) struct Reactor {
    ring: Ring,
    submitters: Submitters,
    callers: Arc<Callers>,
    /// Under way, wherever they are.
    transfers: usize,
    /// Some have been passed to helpers since the poller last made way.
    has_delegated: bool,
}

impl Reactor {
    /// Only the calling thread may use the result. Its helpers run on `cpus`.
    pub(crate) fn new(cpus: &[usize], doorbell: &Arc<Doorbell>) -> io::Result<Self> {
        let ring = Ring::new(COMPLETIONS)?;
        ring.set_up_helpers(cpus)?;
        Ok(Self {
            ring,
            submitters: Submitters::start(cpus, doorbell),
            callers: Callers::new(cpus, Arc::clone(doorbell)),
            transfers: 0,
            has_delegated: false,
        })
    }

    /// A helper on this CPU would otherwise wait for the end of the poller's time slice.
    #[inline]
    pub(crate) fn make_way_for_helpers(&mut self, is_idle: bool) {
        if mem::take(&mut self.has_delegated) || is_idle && self.transfers > 0 {
            std::thread::yield_now();
        }
    }

    pub(crate) fn watch(&mut self, owner: usize, tag: u64, file: Arc<File>) {
        self.ring.watch(owner, tag, file);
    }

    /// Ends one of a task's watches, or all of them.
    pub(crate) fn unwatch(&mut self, task: usize, only: Option<u64>) {
        self.ring.unwatch(task, only);
    }

    #[inline]
    pub(crate) fn submit(
        &mut self,
        owner: usize,
        transfer: Box<Transfer>,
        call: Call,
        start: Start,
    ) {
        self.transfers += 1;
        self.has_delegated |= start != Start::OnPoller;
        match start {
            Start::OnPoller | Start::OnHelper => self.ring.submit(owner, transfer, call, start),
            Start::OnThread => self.callers.submit(owner, transfer, call),
            Start::InBatch { store } => match self.submitters.of(store) {
                Some(submitter) => submitter.add(owner, transfer, call),
                None => self.ring.submit(owner, transfer, call, Start::OnHelper),
            },
        }
    }

    /// Starts the new calls, and waits for an event for up to `patience`, if there is one.
    #[inline]
    pub(crate) fn exchange(&mut self, patience: Option<Duration>) {
        if self.has_delegated {
            self.submitters.send_batches();
        }
        self.ring.exchange(patience);
    }

    #[inline]
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        let event = self.ring.next_event()?;
        self.transfers -= usize::from(matches!(event, Event::Transferred { .. }));
        Some(event)
    }

    /// Look for these when the doorbell has rung.
    pub(crate) fn next_event_of_threads(&mut self) -> Option<Event> {
        let event = self.submitters.next_event().or_else(|| self.callers.next_event());
        event.inspect(|_| self.transfers -= 1)
    }
}
