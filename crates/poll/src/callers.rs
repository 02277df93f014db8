//! Threads that make plain, blocking calls for a poller, on proxies and on files that io_uring gets wrong.
//!
//! There is one for each call under way, so that a hung file holds up no other.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::doorbell::Doorbell;
use crate::ring::Event;
use crate::{Call, Transfer};

/// A thread ends once it has had no call for this long.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Callers {
    state: Mutex<State>,
    has_errand: Condvar,
    cpus: CpuSet,
    doorbell: Arc<Doorbell>,
}

#[derive(Default)]
struct State {
    errands: VecDeque<(usize, Box<Transfer>, Call)>,
    /// The threads that will look at `errands` before they make a call or end.
    free: usize,
    done: VecDeque<Event>,
}

impl Callers {
    pub(crate) fn new(cpus: &[usize], doorbell: Arc<Doorbell>) -> Arc<Self> {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        Arc::new(Self { state: Mutex::default(), has_errand: Condvar::new(), cpus: set, doorbell })
    }

    pub(crate) fn submit(self: &Arc<Self>, owner: usize, transfer: Box<Transfer>, call: Call) {
        let mut state = self.state();
        if state.free == state.errands.len() {
            let callers = Arc::clone(self);
            if thread::Builder::new().name("caller".into()).spawn(move || callers.serve()).is_err()
            {
                let result = Err(Errno::CANCELED);
                state.done.push_back(Event::Transferred { owner, transfer, result });
                return self.doorbell.ring();
            }
            state.free += 1;
        }
        state.errands.push_back((owner, transfer, call));
        self.has_errand.notify_one();
    }

    /// The doorbell rings when there is one.
    pub(crate) fn next_event(&self) -> Option<Event> {
        self.state().done.pop_front()
    }

    fn serve(&self) {
        // Failing that, the thread shares the poller's CPU, which is only slower.
        let _ = sched_setaffinity(None, &self.cpus);
        loop {
            let is_idle = |state: &mut State| state.errands.is_empty();
            let waited = self.has_errand.wait_timeout_while(self.state(), PATIENCE, is_idle);
            let (mut state, _) = waited.expect("nothing panics under this lock");
            state.free -= 1;
            let Some((owner, mut transfer, call)) = state.errands.pop_front() else { return };
            drop(state);

            let result = transfer.call_inline(call);
            let mut state = self.state();
            state.done.push_back(Event::Transferred { owner, transfer, result });
            state.free += 1;
            drop(state);
            self.doorbell.ring();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}
