//! Threads that start a poller's direct I/O on files in batches, each through an io_uring of its own.
//!
//! A file system can make the thread that starts a call wait, so the poller must not be that thread.
//! io_uring's helpers start calls one by one, which costs the block layer its batches. A submitter
//! serves one file system at a time, so that one which hangs holds up no other.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::{io, mem, thread};

use rustix::thread::{CapabilitySet, CapabilitySets, CpuSet, sched_setaffinity, set_capabilities};

use crate::doorbell::Doorbell;
use crate::ring::{Event, Ring};
use crate::{Call, Start, Transfer};

/// For each poller. They are made at the start, since a confined daemon can make no io_uring.
const COUNT: usize = 4;
const COMPLETIONS: u32 = 1024;

type Errand = (usize, Box<Transfer>, Call);

pub(crate) struct Submitters(Vec<Submitter>);

pub(crate) struct Submitter {
    /// The one that it serves while it has any calls.
    store: u64,
    calls: usize,
    batch: Vec<Errand>,
    returned: VecDeque<Event>,
    shared: Arc<Shared>,
}

struct Shared {
    bell: Arc<Doorbell>,
    trays: Mutex<Trays>,
}

#[derive(Default)]
struct Trays {
    errands: Vec<Errand>,
    events: VecDeque<Event>,
    is_closed: bool,
}

impl Submitters {
    /// With fewer, or none, the calls are only slower.
    pub(crate) fn start(cpus: &[usize], poller: &Arc<Doorbell>) -> Self {
        Self((0..COUNT).map_while(|_| Submitter::start(cpus, poller).ok()).collect())
    }

    /// `None` if all are serving other stores.
    #[inline]
    pub(crate) fn of(&mut self, store: u64) -> Option<&mut Submitter> {
        let own = self.0.iter().position(|it| it.store == store);
        let position = own.or_else(|| self.0.iter().position(|it| it.calls == 0))?;
        self.0[position].store = store;
        Some(&mut self.0[position])
    }

    pub(crate) fn send_batches(&mut self) {
        for Submitter { batch, shared, .. } in self.0.iter_mut().filter(|it| !it.batch.is_empty()) {
            let mut trays = shared.trays();
            let has_been_told = !trays.errands.is_empty();
            trays.errands.append(batch);
            drop(trays);
            if !has_been_told {
                shared.bell.ring();
            }
        }
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.0.iter_mut().filter(|it| it.calls > 0).find_map(|it| {
            if it.returned.is_empty() {
                mem::swap(&mut it.returned, &mut it.shared.trays().events);
            }
            it.returned.pop_front().inspect(|_| it.calls -= 1)
        })
    }
}

impl Submitter {
    fn start(cpus: &[usize], poller: &Arc<Doorbell>) -> io::Result<Self> {
        let shared = Arc::new(Shared { bell: Doorbell::new()?, trays: Mutex::default() });
        let (own, poller, cpus) = (Arc::clone(&shared), Arc::clone(poller), cpus.to_vec());
        let (report, started) = mpsc::channel();
        thread::Builder::new().name("submitter".into()).spawn(move || {
            if let Ok(ring) = prepare_thread(&cpus)
                && report.send(()).is_ok()
            {
                own.serve(ring, &poller);
            }
        })?;
        started.recv().map_err(io::Error::other)?;
        Ok(Self { store: 0, calls: 0, batch: Vec::new(), returned: VecDeque::new(), shared })
    }

    #[inline]
    pub(crate) fn add(&mut self, owner: usize, transfer: Box<Transfer>, call: Call) {
        self.calls += 1;
        self.batch.push((owner, transfer, call));
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        self.shared.trays().is_closed = true;
        self.shared.bell.ring();
    }
}

fn prepare_thread(cpus: &[usize]) -> io::Result<Ring> {
    let (mut set, ring, none) = (CpuSet::new(), Ring::new(COMPLETIONS)?, CapabilitySet::empty());
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set)?;
    ring.set_up_helpers(cpus)?;
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(ring)
}

impl Shared {
    fn serve(&self, mut ring: Ring, poller: &Doorbell) {
        let (mut errands, mut events) = (Vec::new(), VecDeque::new());
        ring.watch(0, 0, Arc::clone(&self.bell.file));
        loop {
            ring.exchange(None);
            // The watch reports each ring of the bell, so that needs no read.
            let all = std::iter::from_fn(|| ring.next_event());
            events.extend(all.filter(|event| matches!(event, Event::Transferred { .. })));
            let mut trays = self.trays();
            if trays.is_closed {
                return;
            }
            let is_news = trays.events.is_empty() && !events.is_empty();
            trays.events.append(&mut events);
            mem::swap(&mut errands, &mut trays.errands);
            drop(trays);
            if is_news {
                poller.ring();
            }
            for (owner, transfer, call) in errands.drain(..) {
                ring.submit(owner, transfer, call, Start::InBatch { store: 0 });
            }
        }
    }

    fn trays(&self) -> MutexGuard<'_, Trays> {
        self.trays.lock().expect("nothing panics under this lock")
    }
}
