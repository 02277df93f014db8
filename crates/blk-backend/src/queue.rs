//! The task that serves one request queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use gangway_poll::{Call, Context, Cost, Gate, Memory, Start, Task, Transfer};
use gangway_session::Virtqueue;
use rustix::io::Errno;

use crate::answer::{answer, refuse, succeed};
use crate::clock::RequestClock;
use crate::cursor::SLICE_LEN;
use crate::health::Reporter;
use crate::helpers::HelperQueue;
use crate::job::{Job, Next};
use crate::request::{Action, Kind, Request, Status, Unanswerable};
use crate::retry::RetryLine;
use crate::slots::{Slot, Slots};
use crate::traffic::Pass;
use crate::write_cache::Durability;
use crate::{Disk, OnFull, Tally};

/// Requests a turn. Small enough that the driver refills one batch while we serve the next.
const BATCH: usize = 16;
/// A turn makes no more calls once they have come to this many bytes.
const TURN_BYTES: usize = SLICE_LEN as usize;
/// With this many bytes to read or write, a store has enough to do until its next completion.
const BACKLOG: u64 = 1 << 20;

pub(crate) struct RequestTask {
    pub(crate) queue: Virtqueue,
    disk: Arc<Disk>,
    pass: Pass,
    durability: Durability,
    slots: Slots,
    /// The transfers whose jobs can go on, and those that wait for the waker.
    ready: VecDeque<Box<Transfer>>,
    waiting: VecDeque<Box<Transfer>>,
    retries: RetryLine,
    helpers: HelperQueue,
    reporter: Reporter,
    /// Of the requests that have a call under way.
    bytes_with_store: u64,
    waker: Option<Waker>,
    gate: Gate,
    /// What is left of the turn's [`TURN_BYTES`].
    bytes_left: usize,
    winding_down: bool,
    clock: RequestClock,
    tally: Tally,
}

impl RequestTask {
    pub(crate) fn new(queue: Virtqueue, disk: Arc<Disk>, durability: Durability) -> Self {
        Self {
            retries: RetryLine::default(),
            helpers: HelperQueue::new(Arc::clone(&disk.helpers), queue.index()),
            reporter: Reporter::new(Arc::clone(&disk.health), queue.index(), Instant::now()),
            pass: Pass::new(Arc::clone(&disk.traffic)),
            queue,
            durability,
            slots: Slots::new(Arc::clone(&disk.slots)),
            ready: VecDeque::new(),
            waiting: VecDeque::new(),
            bytes_with_store: 0,
            waker: None,
            gate: Gate::new(Arc::clone(&disk.throttle)),
            bytes_left: 0,
            winding_down: false,
            clock: RequestClock::new(),
            tally: Tally::default(),
            disk,
        }
    }

    #[inline]
    fn may_admit(&self) -> bool {
        self.pass.is_open()
            && !self.gate.is_closed()
            && !self.retries.is_formed()
            && self.slots.have_room()
            && !self.queue.is_broken()
    }

    /// Returns whether it has taken any request.
    fn admit_batch(&mut self, now: Instant) -> bool {
        if self.winding_down {
            return false;
        }
        if self.gate.is_waiting(now) || !self.may_admit() {
            // The requests wait in the ring, and that time is part of their latency.
            self.look_at_ring(self.queue.ring.size() as usize, now);
            return false;
        }
        // An earlier turn may have left chains that it checked and did not take.
        if self.queue.ring.window().is_empty() && self.look_at_ring(BATCH, now) == 0 {
            return false;
        }
        for chain in self.queue.ring.window().chains(0).take(BATCH) {
            chain.readable.prefetch(1);
            chain.writable.prefetch_last_for_writing();
        }
        self.slots.update_share();
        let (waiting, nanos) = (self.queue.ring.window().len(), self.clock.nanos(now));
        for _ in 0..waiting.min(BATCH) {
            if !self.may_admit() {
                break;
            }
            if let Err(cause) = self.admit(now, nanos) {
                self.queue.fail(cause);
            }
        }
        self.queue.ring.window().len() < waiting
    }

    #[inline]
    fn look_at_ring(&mut self, limit: usize, now: Instant) -> usize {
        let count = self.queue.fill(limit);
        self.clock.note_arrivals(count, now);
        count
    }

    /// Answers the first request of the window or readies its job, unless a rate limit holds it.
    #[inline]
    fn admit(&mut self, now: Instant, nanos: u64) -> Result<(), Unanswerable> {
        let Some(chain) = self.queue.ring.window().chain(0) else { return Ok(()) };
        let disk = &*self.disk;
        let Request { action, mut data, status } = Request::parse(chain, disk)?;
        if let Action::Work(work) = &action {
            let size = if work.kind == Kind::Discard { 0 } else { work.len() };
            if !self.gate.admit(Cost { count: 1, size }, now) {
                return Ok(());
            }
            if work.kind == Kind::Flush {
                disk.write_cache.note_flush();
            }
        }
        let times = self.clock.admit(nanos);
        let written = match (action, &self.pass.image) {
            (Action::Refuse(outcome), _) => refuse(outcome, status, &mut self.tally),
            (Action::Identify, _) => data.write(&disk.serial) as u32 + answer(Status::Ok, status),
            (Action::Work(work), None) => {
                self.clock.note_end(times);
                succeed(&work, status, &mut self.tally)
            }
            (Action::Work(work), Some(image)) => {
                let durable = disk.write_cache.is_write_through(self.durability);
                let mut job = Job::new(&work, durable, disk.options.on_full, image);
                job.has_company = !self.slots.are_idle() || self.queue.ring.window().len() > 1;
                let mut transfer = self.slots.occupy((work, job), status, image);
                transfer.guest.hold(data);
                let slot = &mut self.slots.all[transfer.tag];
                (slot.receipt, slot.times) = (self.queue.ring.accept(), times);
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
        let Some(image) = &self.pass.image else { return false };
        let waker = self.waker.get_or_insert_with(|| cx.waker());
        let is_direct = image.file.geometry.direct.is_some();
        let mut any = self.helpers.submit_granted(cx);
        // A job that has just made its last call is answered in the same turn.
        let mut is_finishing = false;
        while (std::mem::take(&mut is_finishing) || self.bytes_left > 0)
            && let Some(mut transfer) = self.ready.pop_front().or_else(|| self.retries.next(cx.now))
        {
            any = true;
            let Slot { receipt, times, serial, work, job, status } =
                &mut self.slots.all[transfer.tag];
            if self.retries.holds_up(transfer.tag) && !job.has_begun() {
                self.retries.join(*serial, transfer);
                continue;
            }
            match job.next(&mut transfer, image, waker) {
                Next::Made(call, result) => {
                    self.bytes_left =
                        self.bytes_left.saturating_sub(weight(call, Start::OnPoller, false));
                    job.record(result, &mut transfer, image, &mut self.tally);
                    is_finishing = job.has_moved_all();
                    self.ready.push_front(transfer);
                }
                Next::Submit(call, start) => {
                    self.bytes_left =
                        self.bytes_left.saturating_sub(weight(call, start, is_direct));
                    self.bytes_with_store += work.payload_len();
                    match start {
                        Start::OnPoller => cx.submit(transfer, call, start),
                        _ => self.helpers.submit(transfer, call, start, waker, cx),
                    }
                }
                Next::Wait => self.waiting.push_back(transfer),
                Next::Retry(lack) => self.retries.defer(*serial, transfer, lack, cx.now),
                Next::Done(outcome) => {
                    let written = match outcome {
                        Ok(()) => succeed(work, status.bytes(), &mut self.tally),
                        Err(error) => {
                            self.disk.status.warn(format_args!("cannot {work}: {error}"));
                            self.disk.health.note_failure(error, cx.now);
                            refuse(Status::IoError, status.bytes(), &mut self.tally)
                        }
                    };
                    if let Some(receipt) = receipt.take() {
                        self.queue.ring.answer(receipt, written);
                    }
                    self.clock.note_end(*times);
                    self.retries.note_end(transfer.tag);
                    self.slots.vacate(transfer);
                }
            }
        }
        any
    }

    /// Tells the disk what this queue is waiting for.
    #[cold]
    fn report(&mut self, now: Instant) {
        let oldest = self.slots.oldest_admission().map(|nanos| self.clock.time(nanos));
        if let Some(news) = self.reporter.report(self.retries.lack(), oldest, now) {
            self.disk.status.warn(news);
        }
    }

    /// Leaves the requests that wait for room unanswered. They go back into the ring.
    fn hand_back_retries(&mut self) {
        let Some(image) = &self.pass.image else { return };
        for transfer in self.retries.dissolve() {
            let Slot { job, receipt, .. } = &mut self.slots.all[transfer.tag];
            job.abandon(image);
            *receipt = None;
            self.slots.vacate(transfer);
        }
    }
}

/// About how many bytes the poller itself touches for a call.
#[inline]
fn weight(call: Call, start: Start, is_direct: bool) -> usize {
    let is_here = start == Start::OnPoller;
    match call {
        Call::Read { into: memory, .. } | Call::Write { from: memory, .. } => match memory {
            // Pinning a page costs much less than copying it.
            Memory::Guest { limit } if is_here && is_direct => limit / 8,
            Memory::Guest { limit } if is_here => limit,
            Memory::Guest { .. } => 0,
            Memory::Scratch { start, end } => end - start,
        },
        Call::Allocate { len, .. } | Call::Discard { len, .. } if is_here => len as usize,
        _ => 0,
    }
}

impl Task for RequestTask {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        self.bytes_left = TURN_BYTES;
        // What has come back goes first, so that the driver can refill while we start more.
        let mut worked = self.run_jobs(cx);
        self.queue.publish(cx.now);
        if !self.pass.is_open() && self.slots.are_idle() {
            self.slots.free_spares();
            self.pass.renew(self.waker.get_or_insert_with(|| cx.waker()));
        }
        if self.ready.is_empty() && self.admit_batch(cx.now) {
            self.run_jobs(cx);
            self.queue.publish(cx.now);
            worked = true;
        }
        if self.reporter.is_due(cx.now) {
            self.report(cx.now);
        }
        // With no store, a turn takes no time that is worth another look at the clock.
        let clock = || if self.pass.image.is_some() { Instant::now() } else { cx.now };
        self.clock.collect(clock, &mut self.tally, &self.disk.latencies);
        self.tally.throttled_nanos += self.gate.take_wait();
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
        let gate = self.gate.alarm().filter(|_| !self.winding_down);
        let report = self.reporter.alarm(!self.slots.are_idle());
        [gate, report, self.retries.alarm(), self.queue.interrupt_due()].into_iter().flatten().min()
    }

    fn unpark(&mut self) {
        self.queue.unpark();
    }

    fn readable(&mut self, _: u64) {
        self.queue.count_kicks();
    }

    #[inline]
    fn transferred(&mut self, mut transfer: Box<Transfer>, result: Result<usize, Errno>) {
        if let Some(image) = &self.pass.image {
            let Slot { work, job, .. } = &mut self.slots.all[transfer.tag];
            self.bytes_with_store -= work.payload_len();
            if job.has_helper() {
                self.helpers.release();
            }
            job.record(result, &mut transfer, image, &mut self.tally);
        }
        self.ready.push_back(transfer);
    }

    fn woken(&mut self) {
        self.ready.append(&mut self.waiting);
    }

    fn wind_down(&mut self) -> bool {
        self.winding_down = true;
        if self.disk.options.on_full == OnFull::Wait {
            self.hand_back_retries();
        }
        self.slots.are_idle()
    }
}
