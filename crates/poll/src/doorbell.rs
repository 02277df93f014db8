//! How any thread gets a poller's attention, for itself or for one of its tasks.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

pub(crate) struct Doorbell {
    pub(crate) file: Arc<File>,
    /// The keys of the tasks whose wakers have been used.
    woken: Mutex<Vec<usize>>,
}

impl Doorbell {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let file = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { file: Arc::new(file.into()), woken: Mutex::default() }))
    }

    pub(crate) fn ring(&self) {
        (&*self.file).write_all(&1u64.to_ne_bytes()).expect("the poller keeps its eventfd drained");
    }

    /// Clears the bell, and swaps the empty `keys` for those of the woken tasks.
    pub(crate) fn answer(&self, keys: &mut Vec<usize>) {
        // The count does not matter, and an earlier call may have cleared it.
        let _ = (&*self.file).read(&mut [0; 8]);
        std::mem::swap(&mut *self.woken(), keys);
    }

    pub(crate) fn waker(self: &Arc<Self>, key: usize) -> Waker {
        Arc::new(TaskWaker { doorbell: Arc::clone(self), key }).into()
    }

    fn woken(&self) -> MutexGuard<'_, Vec<usize>> {
        self.woken.lock().expect("nothing panics under this lock")
    }
}

struct TaskWaker {
    doorbell: Arc<Doorbell>,
    key: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.doorbell.woken().push(self.key);
        self.doorbell.ring();
    }
}
