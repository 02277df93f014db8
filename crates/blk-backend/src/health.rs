//! What a disk's queues are waiting for, for the operator and for the daemon's stop.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gangway_session::{Condition, Trouble};
use rustix::io::Errno;

use crate::retry::Lack;

/// How often a busy queue looks at its requests. One that is older than this lags.
const INTERVAL: Duration = Duration::from_millis(100);
const STALL: Duration = Duration::from_secs(5);
/// How long a failed request shows.
const MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Lacks(Lack),
    Lags { since: Instant },
}

#[derive(Default)]
pub(crate) struct Health(Mutex<State>);

#[derive(Default)]
struct State {
    /// By queue.
    waits: HashMap<usize, Wait>,
    last_failure: Option<(Errno, Instant)>,
}

impl Health {
    #[cold]
    pub(crate) fn note_failure(&self, error: Errno, now: Instant) {
        self.state().last_failure = Some((error, now));
    }

    /// When the oldest request that lags was taken.
    pub(crate) fn lags_since(&self) -> Option<Instant> {
        let since = |wait: &Wait| match *wait {
            Wait::Lags { since } => Some(since),
            Wait::Lacks(_) => None,
        };
        self.state().waits.values().filter_map(since).min()
    }

    pub(crate) fn trouble(&self, now: Instant) -> Option<Trouble> {
        if let Some(age) = self.lags_since().map(|since| now - since).filter(|&age| age >= STALL) {
            let cause = format!("its store has left a request unanswered for {} s", age.as_secs());
            return Some(Trouble::new(Condition::StoreStalled, cause));
        }
        let state = self.state();
        let is_lacking = |&lack: &Lack| state.waits.values().any(|&wait| wait == Wait::Lacks(lack));
        if let Some(lack) = [Lack::Room, Lack::Thread].into_iter().find(is_lacking) {
            return Some(describe(lack));
        }
        let (error, _) = state.last_failure.filter(|&(_, time)| now - time < MEMORY)?;
        Some(match error {
            Errno::NOSPC | Errno::DQUOT => {
                Trouble::new(Condition::StoreFull, "its store is full, and writes fail")
            }
            _ => Trouble::new(Condition::StoreFailing, format_args!("a request failed: {error}")),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

fn describe(lack: Lack) -> Trouble {
    match lack {
        Lack::Room => {
            Trouble::new(Condition::StoreFull, "its store is full, and requests wait for space")
        }
        Lack::Thread => Trouble::out_of_threads(),
    }
}

/// One queue's part in its disk's health.
pub(crate) struct Reporter {
    health: Arc<Health>,
    queue: usize,
    reported: Option<Wait>,
    due: Instant,
}

impl Reporter {
    pub(crate) fn new(health: Arc<Health>, queue: usize, now: Instant) -> Self {
        Self { health, queue, reported: None, due: now + INTERVAL }
    }

    #[inline]
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        now >= self.due
    }

    /// An idle queue with nothing to take back need not wake for a report.
    pub(crate) fn alarm(&self, has_requests: bool) -> Option<Instant> {
        (has_requests || self.reported.is_some()).then_some(self.due)
    }

    /// `oldest` is when the oldest unanswered request was taken. Returns a line for the log.
    pub(crate) fn report(
        &mut self,
        lack: Option<Lack>,
        oldest: Option<Instant>,
        now: Instant,
    ) -> Option<String> {
        let lag = oldest.filter(|&since| now - since >= INTERVAL).map(|since| Wait::Lags { since });
        let wait = lack.map(Wait::Lacks).or(lag);
        let is_news = std::mem::replace(&mut self.reported, wait) != wait;
        // A hung store should cost its poller next to nothing.
        let is_hung =
            !is_news && matches!(wait, Some(Wait::Lags { since }) if now - since >= STALL);
        self.due = now + if is_hung { 10 * INTERVAL } else { INTERVAL };
        if !is_news {
            return None;
        }
        match wait {
            Some(wait) => self.health.state().waits.insert(self.queue, wait),
            None => self.health.state().waits.remove(&self.queue),
        };
        lack.map(|lack| describe(lack).cause)
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.health.state().waits.remove(&self.queue);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trouble_shows_for_as_long_as_any_queue_has_it() {
        let (health, start) = (Arc::new(Health::default()), Instant::now());
        let shown = |time| health.trouble(start + time).map(|trouble| trouble.condition);
        let [mut first, mut second] = [0, 1].map(|at| Reporter::new(health.clone(), at, start));
        first.report(None, Some(start), start + INTERVAL / 2);
        assert_eq!(health.lags_since(), None);
        first.report(None, Some(start), start + INTERVAL);
        assert_eq!(health.lags_since(), Some(start));
        assert_eq!([INTERVAL, STALL].map(shown), [None, Some(Condition::StoreStalled)]);

        assert!(first.report(Some(Lack::Room), Some(start), start + STALL).is_some());
        assert!(first.report(Some(Lack::Room), Some(start), start + STALL).is_none());
        second.report(Some(Lack::Room), Some(start), start + STALL);
        first.report(None, None, start + STALL);
        assert_eq!(shown(STALL), Some(Condition::StoreFull));
        drop(second);
        assert_eq!(shown(STALL), None);

        health.note_failure(Errno::IO, start);
        assert_eq!([STALL, MEMORY].map(shown), [Some(Condition::StoreFailing), None]);
    }
}
