//! Bounds the threads that one disk can tie up, and shares them evenly among its queues.
//!
//! A call that does not start on the poller takes a helper thread. Direct I/O gives that back at
//! once, but on a store that hangs, each call keeps its own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use gangway_poll::{Call, Context, Start, Transfer};

/// As many as QEMU's thread pool has.
const MAX_CALLS: usize = 64;

/// A disk's allowance of such calls.
#[derive(Default)]
pub(crate) struct Helpers(Mutex<State>);

#[derive(Default)]
struct State {
    in_use: usize,
    /// The queues that wait. They get one call each in turn.
    line: VecDeque<Waiter>,
    /// By queue, the calls that it has been granted and does not know of yet.
    granted: Vec<usize>,
}

struct Waiter {
    queue: usize,
    wanted: usize,
    waker: Waker,
}

impl Helpers {
    /// If not now, then the call is granted later, and `waker` is used.
    fn take(&self, queue: usize, waker: &Waker) -> bool {
        let state = &mut *self.state();
        if state.in_use < MAX_CALLS {
            state.in_use += 1;
            return true;
        }
        state.granted.resize(state.granted.len().max(queue + 1), 0);
        match state.line.iter_mut().find(|waiter| waiter.queue == queue) {
            Some(waiter) => waiter.wanted += 1,
            None => state.line.push_back(Waiter { queue, wanted: 1, waker: waker.clone() }),
        }
        false
    }

    fn release(&self, queue: usize) {
        let state = &mut *self.state();
        let Some(mut next) = state.line.pop_front() else {
            state.in_use -= 1;
            return;
        };
        state.granted[next.queue] += 1;
        // The queue that releases is about to get a turn anyway.
        if next.queue != queue && state.granted[next.queue] == 1 {
            next.waker.wake_by_ref();
        }
        next.wanted -= 1;
        if next.wanted > 0 {
            state.line.push_back(next);
        }
    }

    fn collect(&self, queue: usize) -> usize {
        std::mem::take(&mut self.state().granted[queue])
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

/// One queue's calls that wait for the allowance.
pub(crate) struct HelperQueue {
    helpers: Arc<Helpers>,
    queue: usize,
    waiting: VecDeque<(Box<Transfer>, Call, Start)>,
}

impl HelperQueue {
    pub(crate) fn new(helpers: Arc<Helpers>, queue: usize) -> Self {
        Self { helpers, queue, waiting: VecDeque::new() }
    }

    pub(crate) fn submit(
        &mut self,
        transfer: Box<Transfer>,
        call: Call,
        start: Start,
        waker: &Waker,
        cx: &mut Context<'_>,
    ) {
        self.waiting.push_back((transfer, call, start));
        if self.helpers.take(self.queue, waker) {
            self.submit_oldest(1, cx);
        }
    }

    /// Returns whether there were any.
    #[inline]
    pub(crate) fn submit_granted(&mut self, cx: &mut Context<'_>) -> bool {
        let count = if self.waiting.is_empty() { 0 } else { self.helpers.collect(self.queue) };
        self.submit_oldest(count, cx);
        count > 0
    }

    #[inline]
    fn submit_oldest(&mut self, count: usize, cx: &mut Context<'_>) {
        for (transfer, call, start) in (0..count).map_while(|_| self.waiting.pop_front()) {
            cx.submit(transfer, call, start);
        }
    }

    /// Call it when one has returned.
    pub(crate) fn release(&self) {
        self.helpers.release(self.queue);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_that_wait_get_the_freed_calls_in_turn_however_many_each_wants() {
        let helpers = Helpers::default();
        let take = |queue, count| (0..count).filter(|_| helpers.take(queue, Waker::noop())).count();
        assert_eq!([take(0, 200), take(1, 100), take(2, 2)], [MAX_CALLS, 0, 0]);
        (0..22).for_each(|_| helpers.release(0));
        assert_eq!([0, 1, 2].map(|queue| helpers.collect(queue)), [10, 10, 2]);
        (22..302).for_each(|_| helpers.release(0));
        assert_eq!([0, 1].map(|queue| helpers.collect(queue)), [200 - MAX_CALLS - 10, 90]);
        assert_eq!(take(2, 100), MAX_CALLS);
    }
}
