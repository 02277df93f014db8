//! A pause, a snapshot or a move of one disk, as far as others can see it or end it.
//!
//! The thread that does the work may hang in a store. So all that keeps the guest waiting is held
//! here, where another thread can let go of it.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::store::ImageFile;
use crate::tracker::Tracker;
use crate::traffic::{Hold, Traffic};

/// An operation that keeps its guest waiting, and gets nowhere for this long, is given up.
const PATIENCE: Duration = Duration::from_secs(3);
const DONE: &str = "it has ended";
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Pause,
    Snapshot,
    Move,
}

pub struct Operation {
    pub purpose: Purpose,
    /// Where a copy goes.
    pub path: PathBuf,
    pub(crate) traffic: Arc<Traffic>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Why it has ended.
    end: Option<String>,
    /// It can no longer be cancelled.
    is_committed: bool,
    /// The guest is meant to wait.
    is_resting: bool,
    hold: Option<Hold>,
    tracked: Option<(Arc<ImageFile>, Arc<Tracker>)>,
    copied: u64,
    /// Since when the guest has been waiting with nothing copied.
    stall: Option<Instant>,
}

impl Operation {
    pub(crate) fn new(purpose: Purpose, path: PathBuf, traffic: Arc<Traffic>) -> Self {
        Self { purpose, path, traffic, state: Mutex::default() }
    }

    /// The bytes that it has dealt with, and those that are left.
    pub fn progress(&self) -> (u64, u64) {
        let state = self.state();
        (state.copied, state.tracked.as_ref().map_or(0, |(_, tracker)| tracker.left_len()))
    }

    /// Fails once it has ended, and says why.
    pub fn ensure_running(&self) -> io::Result<()> {
        self.running().map(drop)
    }

    /// Why it has been cancelled or given up, if it has.
    pub fn cancellation(&self) -> Option<String> {
        self.state().end.clone().filter(|cause| cause != DONE)
    }

    /// Lets the guest go on at once. Returns whether it was still possible to cancel.
    pub fn cancel(&self, cause: &str) -> bool {
        let mut state = self.state();
        !state.is_committed && state.end(cause)
    }

    /// Call it often while a thread works on the operation.
    pub fn supervise(&self, now: Instant) {
        let mut state = self.state();
        let is_awaited = state.tracked.as_ref().is_some_and(|(_, tracker)| tracker.is_awaited());
        let is_stalled =
            (is_awaited || state.hold.is_some()) && !state.is_resting && !state.is_committed;
        state.stall = is_stalled.then(|| state.stall.unwrap_or(now));
        if state.stall.is_some_and(|since| now - since >= PATIENCE) {
            state.end(&format!("a store has kept the guest waiting for {} s", PATIENCE.as_secs()));
        }
    }

    pub(crate) fn finish(&self) {
        self.state().end(DONE);
    }

    pub(crate) fn commit(&self) -> io::Result<()> {
        self.running().map(|mut state| state.is_committed = true)
    }

    pub(crate) fn rest(&self) -> io::Result<()> {
        self.running().map(|mut state| state.is_resting = true)
    }

    pub(crate) fn hold(&self) -> io::Result<()> {
        self.running().map(|mut state| state.hold = Some(self.traffic.hold()))
    }

    /// Until the requests that were in flight at the hold have ended.
    pub(crate) fn await_calm(&self) -> io::Result<()> {
        while !self.traffic.await_calm(LOOK_INTERVAL) {
            self.ensure_running()?;
        }
        self.ensure_running()
    }

    /// Fails if the guest has been let go before.
    pub(crate) fn release(&self) -> io::Result<()> {
        self.running().map(|mut state| state.hold = None)
    }

    pub(crate) fn track(
        &self,
        file: &Arc<ImageFile>,
        tracker: Tracker,
    ) -> io::Result<Arc<Tracker>> {
        let (mut state, tracker) = (self.running()?, Arc::new(tracker));
        file.track(Some(Arc::clone(&tracker)));
        state.tracked = Some((Arc::clone(file), Arc::clone(&tracker)));
        Ok(tracker)
    }

    pub(crate) fn note_copy(&self, len: u64) -> io::Result<()> {
        self.running().map(|mut state| (state.copied, state.stall) = (state.copied + len, None))
    }

    fn running(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.state();
        state.end.clone().map_or(Ok(state), |cause| Err(io::Error::other(cause)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

impl State {
    /// Returns whether it was running.
    fn end(&mut self, cause: &str) -> bool {
        if let Some((file, tracker)) = self.tracked.take() {
            file.track(None);
            tracker.give_up();
        }
        self.hold = None;
        let was_running = self.end.is_none();
        self.end.get_or_insert_with(|| cause.to_owned());
        was_running
    }
}
