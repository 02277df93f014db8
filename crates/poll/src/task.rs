//! What a poller asks of its tasks, and what it offers them.

use std::any::Any;
use std::fs::File;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rustix::io::Errno;

use crate::reactor::Reactor;
use crate::schedule::Schedule;
use crate::{Account, Call, Start, Transfer};

/// Work that lives on a poller. No method may block.
pub trait Task: Any + Send {
    /// Does a bounded amount of work, and returns whether there was any.
    fn turn(&mut self, cx: &mut Context<'_>) -> bool;

    /// Whether it waits for so much I/O that new work would only queue behind that. While all active
    /// tasks do, the poller sleeps until a completion, and asks for no kick.
    fn is_backlogged(&self) -> bool {
        false
    }

    /// Arranges to be notified of new work, then looks once more. Returns whether the task may be
    /// parked.
    fn park(&mut self) -> bool;

    /// When to unpark the task that has just been parked, if nothing else does.
    fn alarm(&self) -> Option<Instant> {
        None
    }

    /// Turns are about to begin again, so notifications are of no use.
    fn unpark(&mut self);

    /// The file that was watched under `tag` has new data.
    fn readable(&mut self, tag: u64);

    /// A submitted call has returned.
    fn transferred(&mut self, transfer: Box<Transfer>, _result: Result<usize, Errno>) {
        drop(transfer);
    }

    /// The task's waker, or that of an earlier task, has been used.
    fn woken(&mut self) {}

    /// The task is wanted back and must start nothing new. Returns whether all that it did start
    /// is finished; it gets turns, and is asked again, until then.
    fn wind_down(&mut self) -> bool {
        true
    }
}

/// Names a task to the other tasks of its poller.
pub struct TaskId<T> {
    pub(crate) key: usize,
    pub(crate) kind: PhantomData<fn() -> T>,
}

impl<T> Clone for TaskId<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TaskId<T> {}

/// The poller, as the running task sees it.
pub struct Context<'a> {
    /// The time at which this round of turns began.
    pub now: Instant,
    pub(crate) key: usize,
    pub(crate) reactor: &'a mut Reactor,
    pub(crate) schedule: &'a mut Schedule,
}

impl Context<'_> {
    /// Reports each arrival of data on `file` to [`Task::readable`]. The watch is edge-triggered.
    pub fn watch(&mut self, file: Arc<File>, tag: u64) {
        self.reactor.watch(self.key, tag, file);
    }

    pub fn unwatch(&mut self, tag: u64) {
        self.reactor.unwatch(self.key, Some(tag));
    }

    /// Starts a call, and hands the transfer to [`Task::transferred`] afterwards.
    #[inline]
    pub fn submit(&mut self, transfer: Box<Transfer>, call: Call, start: Start) {
        self.reactor.submit(self.key, transfer, call, start);
    }

    /// For a task that has no account: puts its turn so far, or since the last charge, on this one.
    pub fn charge(&mut self, account: &Account) {
        self.schedule.charge(account, Instant::now());
    }

    /// Lets any thread cause a call of [`Task::woken`].
    pub fn waker(&self) -> Waker {
        self.schedule.doorbell.waker(self.key)
    }

    /// Borrows another task of this poller, and unparks it to see to what the caller leaves it.
    ///
    /// # Panics
    ///
    /// If that task has left the poller, or is the caller.
    pub fn peer<T: Task>(&mut self, id: TaskId<T>) -> &mut T {
        downcast(self.schedule.wake(id.key, self.now))
    }
}

pub(crate) fn downcast<T: Task>(task: &mut dyn Task) -> &mut T {
    (task as &mut dyn Any).downcast_mut().expect("a task's id carries its type")
}
