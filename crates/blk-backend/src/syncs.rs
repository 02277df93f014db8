//! Lets one sync of an image run at a time, on behalf of everyone who asked before it began.
//!
//! The kernel reports lost writes to one sync and then forgets them. So a second sync beside the
//! first, or any after a failure, would prove nothing.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use rustix::io::Errno;

use crate::waiters::Waiters;

/// The number of the first sync that covers a request.
#[derive(Clone, Copy)]
pub(crate) struct SyncTicket(u64);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum SyncTurn {
    /// The caller must sync, [`finish`](Syncs::finish), and ask again.
    Lead,
    Wait,
    Done(Result<(), Errno>),
}

#[derive(Default)]
pub(crate) struct Syncs(Mutex<State>);

#[derive(Default)]
struct State {
    started: u64,
    succeeded: u64,
    failure: Option<Errno>,
    waiters: Waiters,
}

impl Syncs {
    pub(crate) fn ticket(&self) -> SyncTicket {
        SyncTicket(self.state().started + 1)
    }

    pub(crate) fn ask(&self, ticket: SyncTicket, waker: &Waker) -> SyncTurn {
        let mut state = self.state();
        if state.succeeded >= ticket.0 {
            SyncTurn::Done(Ok(()))
        } else if let Some(failure) = state.failure {
            SyncTurn::Done(Err(failure))
        } else if state.started == state.succeeded {
            state.started += 1;
            SyncTurn::Lead
        } else {
            state.waiters.add(waker);
            SyncTurn::Wait
        }
    }

    pub(crate) fn finish(&self, outcome: Result<(), Errno>) {
        let mut state = self.state();
        state.succeeded += u64::from(outcome.is_ok());
        state.failure = outcome.err();
        state.waiters.wake_all();
    }

    pub(crate) fn failure(&self) -> Option<Errno> {
        self.state().failure
    }

    /// In place of `finish`, for a sync that never began.
    pub(crate) fn withdraw(&self) {
        let mut state = self.state();
        state.started -= 1;
        state.waiters.wake_all();
    }

    /// The whole procedure, for a thread that may block.
    pub(crate) fn run(&self, sync: impl Fn() -> Result<(), Errno>) -> Result<(), Errno> {
        let (ticket, waker) = (self.ticket(), Arc::new(Sleeper(thread::current())).into());
        loop {
            match self.ask(ticket, &waker) {
                SyncTurn::Lead => self.finish(sync()),
                SyncTurn::Wait => thread::park(),
                SyncTurn::Done(outcome) => return outcome,
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

struct Sleeper(Thread);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_covers_only_those_who_asked_before_it_began() {
        let syncs = Syncs::default();
        let ask = |ticket| syncs.ask(ticket, Waker::noop());
        let early = [syncs.ticket(), syncs.ticket()];
        assert_eq!(early.map(ask), [SyncTurn::Lead, SyncTurn::Wait]);
        let late = syncs.ticket();
        assert_eq!(ask(late), SyncTurn::Wait);
        syncs.finish(Ok(()));
        assert_eq!(ask(late), SyncTurn::Lead);
        syncs.withdraw();
        assert_eq!(ask(late), SyncTurn::Lead);
        syncs.finish(Err(Errno::IO));
        assert_eq!(ask(early[1]), SyncTurn::Done(Ok(())));
        assert_eq!(ask(late), SyncTurn::Done(Err(Errno::IO)));
        assert_eq!(syncs.run(|| Ok(())), Err(Errno::IO));
    }
}
