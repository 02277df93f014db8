//! Which image a disk's queues use, and a way to hold them all with nothing in flight.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use slab::Slab;

use crate::Image;

pub(crate) struct Traffic {
    is_held: AtomicBool,
    state: Mutex<State>,
    has_calmed: Condvar,
}

struct State {
    /// `None` for a disk without data.
    image: Option<Arc<Image>>,
    holds: usize,
    queues: Slab<Waker>,
    /// Of those, the ones that may have requests in flight.
    inside: usize,
}

impl Traffic {
    pub(crate) fn new(image: Option<Arc<Image>>) -> Arc<Self> {
        let state = Mutex::new(State { image, holds: 0, queues: Slab::new(), inside: 0 });
        Arc::new(Self { is_held: false.into(), state, has_calmed: Condvar::new() })
    }

    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }

    pub(crate) fn image(&self) -> Option<Arc<Image>> {
        self.state().image.clone()
    }

    /// No queue may be inside. Returns the old one, so that it is not closed under the lock.
    pub(crate) fn replace_image(&self, image: Image) -> Option<Arc<Image>> {
        self.state().image.replace(Arc::new(image))
    }

    /// Queues take no more requests until the result is dropped.
    pub(crate) fn hold(self: &Arc<Self>) -> Hold {
        self.change_holds(1);
        Hold(Arc::clone(self))
    }

    /// Returns whether all requests have ended in that time.
    pub(crate) fn await_calm(&self, patience: Duration) -> bool {
        let waited = self.has_calmed.wait_timeout_while(self.state(), patience, |it| it.inside > 0);
        waited.is_ok_and(|(state, _)| state.inside == 0)
    }

    fn change_holds(&self, change: isize) {
        let mut state = self.state();
        state.holds = state.holds.saturating_add_signed(change);
        self.is_held.store(state.holds > 0, Relaxed);
        state.queues.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

pub(crate) struct Hold(Arc<Traffic>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.change_holds(-1);
    }
}

/// One queue's standing. It may take requests only while it is inside.
pub(crate) struct Pass {
    traffic: Arc<Traffic>,
    /// Among the queues, from its first turn on.
    key: Option<usize>,
    is_inside: bool,
    /// Only while it is inside.
    pub(crate) image: Option<Arc<Image>>,
}

impl Pass {
    pub(crate) fn new(traffic: Arc<Traffic>) -> Self {
        Self { traffic, key: None, is_inside: false, image: None }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_inside && !self.traffic.is_held()
    }

    /// Call it when the pass is not open and nothing is in flight. `waker` is used at each change.
    #[cold]
    pub(crate) fn renew(&mut self, waker: &Waker) {
        let mut state = self.traffic.state();
        self.key.get_or_insert_with(|| state.queues.insert(waker.clone()));
        state.inside -= usize::from(self.is_inside);
        self.is_inside = state.holds == 0;
        state.inside += usize::from(self.is_inside);
        self.image = state.image.clone().filter(|_| self.is_inside);
        self.traffic.has_calmed.notify_all();
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = self.traffic.state();
        self.key.map(|key| state.queues.remove(key));
        state.inside -= usize::from(self.is_inside);
        self.traffic.has_calmed.notify_all();
    }
}
