//! The task that serves one request queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use gangway_poll::{Call, Context, Memory, Pause, Start, Task, Transfer};
use gangway_session::Virtqueue;
use gangway_vring::GuestBytes;
use rustix::io::Errno;

use crate::clock::RequestClock;
use crate::job::{Job, Next};
use crate::request::{Action, Kind, Request, Status, Unanswerable, Work};
use crate::slots::{Slot, Slots};
use crate::write_cache::Durability;
use crate::{Disk, Store, Tally};

/// Requests a turn. Small enough that the driver refills one batch while we serve the next.
const BATCH: usize = 16;
/// A turn makes no more calls once they have come to this many bytes.
const TURN_BYTES: usize = 1 << 20;
/// With this many bytes to read or write, a store has enough to do until its next completion.
const BACKLOG: u64 = 1 << 20;

pub(crate) struct RequestTask {
    pub(crate) queue: Virtqueue,
    disk: Arc<Disk>,
    durability: Durability,
    slots: Slots,
    /// The transfers whose jobs can go on, and those that wait for the waker.
    ready: VecDeque<Box<Transfer>>,
    waiting: VecDeque<Box<Transfer>>,
    /// Of the requests that have a call under way.
    bytes_with_store: u64,
    waker: Option<Waker>,
    pause: Pause,
    winding_down: bool,
    clock: RequestClock,
    tally: Tally,
}

impl RequestTask {
    pub(crate) fn new(queue: Virtqueue, disk: Arc<Disk>, durability: Durability) -> Self {
        Self {
            queue,
            durability,
            slots: Slots::new(Arc::clone(&disk.slots)),
            ready: VecDeque::new(),
            waiting: VecDeque::new(),
            bytes_with_store: 0,
            waker: None,
            pause: Pause::new(&disk.throttle, Instant::now()),
            winding_down: false,
            clock: RequestClock::new(),
            tally: Tally::default(),
            disk,
        }
    }

    #[inline]
    fn may_admit(&self) -> bool {
        !self.pause.is_on() && self.slots.have_room() && !self.queue.is_broken()
    }

    fn admit_batch(&mut self, now: Instant) -> bool {
        if self.winding_down || self.pause.lasts(&self.disk.throttle, now) || !self.may_admit() {
            return false;
        }
        // An earlier turn may have left chains that it checked and did not take.
        if self.queue.ring.window().is_empty() && self.queue.fill(BATCH) == 0 {
            return false;
        }
        for chain in self.queue.ring.window().chains(0) {
            chain.readable.prefetch(1);
            chain.writable.prefetch_last_for_writing();
        }
        while self.may_admit() && !self.queue.ring.window().is_empty() {
            if let Err(cause) = self.admit(now) {
                self.queue.fail(cause);
            }
        }
        true
    }

    /// Answers the first request of the window, or readies its job.
    #[inline]
    fn admit(&mut self, now: Instant) -> Result<(), Unanswerable> {
        let Some(chain) = self.queue.ring.window().chain(0) else { return Ok(()) };
        let disk = &*self.disk;
        let Request { action, mut data, status } = Request::parse(chain, disk)?;
        if disk.throttle.is_on()
            && let Action::Work(work) = &action
        {
            disk.throttle.charge(1, if work.kind == Kind::Discard { 0 } else { work.len() }, now);
            self.pause = Pause::new(&disk.throttle, now);
        }
        if let Action::Work(Work { kind: Kind::Flush, .. }) = action {
            disk.write_cache.note_flush();
        }
        let written = match (action, &disk.store) {
            (Action::Refuse(outcome), _) => refuse(outcome, status, &mut self.tally),
            (Action::Identify, _) => data.write(&disk.serial) as u32 + answer(Status::Ok, status),
            (Action::Work(work), Store::Null { .. }) => succeed(&work, status, &mut self.tally),
            (Action::Work(work), Store::Image(image)) => {
                let job =
                    Job::new(&work, disk.write_cache.is_write_through(self.durability), image);
                let mut transfer = self.slots.occupy((work, job), status, image);
                transfer.guest.hold(data);
                let slot = &mut self.slots.all[transfer.tag];
                (slot.receipt, slot.admitted_at) =
                    (self.queue.ring.accept(), self.clock.nanos(now));
                self.ready.push_back(transfer);
                return Ok(());
            }
        };
        if let Some(receipt) = self.queue.ring.accept() {
            self.queue.ring.answer(receipt, written);
        }
        Ok(())
    }

    /// Moves the ready jobs on, and returns whether there were any.
    fn run_jobs(&mut self, cx: &mut Context<'_>) -> bool {
        let Store::Image(image) = &self.disk.store else { return false };
        let waker = self.waker.get_or_insert_with(|| cx.waker());
        let (any, mut bytes) = (!self.ready.is_empty(), 0);
        while bytes < TURN_BYTES
            && let Some(mut transfer) = self.ready.pop_front()
        {
            let Slot { receipt, admitted_at, work, job, status } =
                &mut self.slots.all[transfer.tag];
            match job.next(&mut transfer, image, waker) {
                Next::Inline(call) => {
                    bytes += weight(call, Start::OnPoller);
                    let result = transfer.call_inline(call);
                    job.record(result, &mut transfer, image, &mut self.tally);
                    self.ready.push_front(transfer);
                }
                Next::Submit(call, start) => {
                    bytes += weight(call, start);
                    self.bytes_with_store += work.payload_len();
                    cx.submit(transfer, call, start);
                }
                Next::Wait => self.waiting.push_back(transfer),
                Next::Done(outcome) => {
                    let written = match outcome {
                        Ok(()) => succeed(work, status.bytes(), &mut self.tally),
                        Err(error) => {
                            self.disk.status.warn(format_args!("cannot {work}: {error}"));
                            refuse(Status::IoError, status.bytes(), &mut self.tally)
                        }
                    };
                    if let Some(receipt) = receipt.take() {
                        self.queue.ring.answer(receipt, written);
                    }
                    self.clock.note_end(*admitted_at);
                    self.slots.vacate(transfer);
                }
            }
        }
        any
    }
}

/// About how many bytes the poller itself touches for a call.
#[inline]
fn weight(call: Call, start: Start) -> usize {
    let is_here = matches!(start, Start::OnPoller | Start::IfCached);
    match call {
        Call::Read { into: memory, .. } | Call::Write { from: memory, .. } => match memory {
            Memory::Guest { limit } if is_here => limit,
            Memory::Guest { .. } => 0,
            Memory::Scratch { start, end } => end - start,
        },
        Call::Allocate { len, .. } if is_here => len as usize,
        _ => 0,
    }
}

/// This and the next two return the length for the used ring.
#[inline]
fn answer(outcome: Status, mut status: GuestBytes<'_>) -> u32 {
    status.write(&[outcome as u8]) as u32
}

fn refuse(outcome: Status, status: GuestBytes<'_>, tally: &mut Tally) -> u32 {
    tally.errors += 1;
    answer(outcome, status)
}

#[inline]
fn succeed(work: &Work, status: GuestBytes<'_>, tally: &mut Tally) -> u32 {
    let written = answer(Status::Ok, status);
    match work.kind {
        Kind::Read => {
            tally.reads += 1;
            tally.read_bytes += work.len();
            return written + work.len() as u32;
        }
        Kind::Write => {
            tally.writes += 1;
            tally.written_bytes += work.len();
        }
        Kind::Flush => tally.flushes += 1,
        Kind::Discard => tally.discards += 1,
        Kind::Zero { .. } => tally.write_zeroes += 1,
    }
    written
}

impl Task for RequestTask {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        // What has come back goes first, so that the driver can refill while we start more.
        let mut worked = self.run_jobs(cx);
        self.queue.publish(cx.now);
        if self.ready.is_empty() && self.admit_batch(cx.now) {
            self.run_jobs(cx);
            self.queue.publish(cx.now);
            worked = true;
        }
        self.tally.request_nanos += self.clock.collect();
        self.tally.flush(&self.disk.counters);
        worked
    }

    fn is_backlogged(&self) -> bool {
        self.bytes_with_store >= BACKLOG
    }

    fn park(&mut self) -> bool {
        self.slots.trim();
        // With no room, it is a completion or the alarm that we wait for.
        self.winding_down
            || !self.may_admit()
            || self.queue.ring.window().is_empty() && self.queue.park()
    }

    fn alarm(&self) -> Option<Instant> {
        let pause = self.pause.alarm().filter(|_| !self.winding_down);
        pause.into_iter().chain(self.queue.interrupt_due()).min()
    }

    fn unpark(&mut self) {
        self.queue.unpark();
    }

    fn readable(&mut self, _: u64) {
        self.queue.count_kicks();
    }

    #[inline]
    fn transferred(&mut self, mut transfer: Box<Transfer>, result: Result<usize, Errno>) {
        if let Store::Image(image) = &self.disk.store {
            let Slot { work, job, .. } = &mut self.slots.all[transfer.tag];
            self.bytes_with_store -= work.payload_len();
            job.record(result, &mut transfer, image, &mut self.tally);
        }
        self.ready.push_back(transfer);
    }

    fn woken(&mut self) {
        self.ready.append(&mut self.waiting);
    }

    fn wind_down(&mut self) -> bool {
        self.winding_down = true;
        self.slots.are_idle()
    }
}
