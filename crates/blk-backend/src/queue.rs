//! The task that serves one request queue.

use std::collections::VecDeque;
use std::sync::Arc;

use gangway_poll::{Context, Operation, Task, Transfer};
use gangway_session::Virtqueue;
use gangway_vring::{GuestBytes, Head, Lease};

use crate::Tally;
use crate::device::Disk;
use crate::request::{Action, Request, Status, Unanswerable};

/// Requests a turn. Small enough that the driver refills one batch while we serve the next.
const BATCH: usize = 16;
/// A turn starts no more I/O once it has started this many bytes.
const TURN_BYTES: usize = 1 << 20;
/// Further requests wait in the ring.
const MAX_IN_FLIGHT: usize = 256;

/// What we must remember to answer a request.
#[derive(Clone, Copy)]
struct Ticket {
    head: Head,
    /// `None` for a request that needs no storage.
    operation: Option<Operation>,
    len: u32,
}

impl Ticket {
    /// Writes the status byte and counts the request. Returns the length for the used ring.
    #[inline]
    fn close(self, outcome: Status, mut status: GuestBytes<'_>, tally: &mut Tally) -> u32 {
        status.write(&[outcome as u8]);
        match self.operation {
            _ if outcome != Status::Ok => tally.errors += 1,
            None => return self.len + 1,
            Some(Operation::Read) => {
                tally.reads += 1;
                tally.read_bytes += u64::from(self.len);
                return self.len + 1;
            }
            Some(Operation::Write | Operation::WriteThrough) => {
                tally.writes += 1;
                tally.written_bytes += u64::from(self.len);
            }
            Some(Operation::Sync) => tally.flushes += 1,
        }
        1
    }
}

struct Slot {
    ticket: Ticket,
    status: Lease,
}

pub(crate) struct RequestQueue {
    pub(crate) queue: Virtqueue,
    disk: Arc<Disk>,
    /// A driver that cannot flush expects every write to be durable.
    write: Operation,
    /// One for each transfer, indexed by its tag.
    slots: Vec<Slot>,
    #[expect(clippy::vec_box, reason = "the kernel needs a transfer to stay in one place")]
    spare: Vec<Box<Transfer>>,
    /// Transfers that are due their next step.
    ready: VecDeque<Box<Transfer>>,
    winding_down: bool,
    tally: Tally,
}

impl RequestQueue {
    pub(crate) fn new(queue: Virtqueue, disk: Arc<Disk>, write: Operation) -> Self {
        Self {
            queue,
            disk,
            write,
            slots: Vec::new(),
            spare: Vec::new(),
            ready: VecDeque::new(),
            winding_down: false,
            tally: Tally::default(),
        }
    }

    fn in_flight(&self) -> usize {
        self.slots.len() - self.spare.len()
    }

    /// How many requests this turn may take from the ring.
    fn room(&self) -> usize {
        if self.winding_down || !self.ready.is_empty() {
            0
        } else {
            BATCH.min(MAX_IN_FLIGHT - self.in_flight())
        }
    }

    fn admit_batch(&mut self) -> bool {
        let count = self.queue.fill(self.room());
        for chain in self.queue.ring.window().chains(0).take(count) {
            chain.readable.prefetch(1);
        }
        for _ in 0..count {
            if let Err(cause) = self.admit() {
                self.queue.fail(cause);
                break;
            }
        }
        count > 0
    }

    /// Answers the first request of the window, or readies its transfer.
    #[inline]
    fn admit(&mut self) -> Result<(), Unanswerable> {
        let Some(chain) = self.queue.ring.window().chain(0) else { return Ok(()) };
        let mut ticket = Ticket { head: chain.head, operation: None, len: 0 };
        let Request { action, mut data, status } =
            Request::parse(chain, &self.disk.store, self.write)?;
        let outcome = match action {
            Action::Refuse(outcome) => outcome,
            Action::Identify => {
                ticket.len = data.write(&self.disk.serial) as u32;
                Status::Ok
            }
            Action::Transfer { operation, offset } => {
                ticket = Ticket { operation: Some(operation), len: data.len() as u32, ..ticket };
                if let Some(backing) = &self.disk.store.backing {
                    let mut transfer = self.spare.pop().unwrap_or_else(|| {
                        self.slots.push(Slot { ticket, status: Lease::default() });
                        backing.new_transfer(self.slots.len() - 1)
                    });
                    let slot = &mut self.slots[transfer.tag];
                    slot.ticket = ticket;
                    slot.status.hold(status);
                    transfer.begin(operation, offset, data);
                    self.queue.ring.take();
                    self.progress(transfer);
                    return Ok(());
                }
                Status::Ok
            }
        };
        let written = ticket.close(outcome, status, &mut self.tally);
        self.queue.ring.take();
        self.queue.ring.complete(ticket.head, written);
        Ok(())
    }

    /// Readies the next step of a transfer or, if it has none left, answers its request.
    #[inline]
    fn progress(&mut self, transfer: Box<Transfer>) {
        let Some(mut outcome) = transfer.outcome() else {
            return self.ready.push_back(transfer);
        };
        let Slot { ticket, status } = &self.slots[transfer.tag];
        if ticket.operation == Some(Operation::Sync) {
            outcome = self.disk.store.vet_sync(outcome);
        }
        let outcome = match outcome {
            Ok(()) => Status::Ok,
            Err(error) => {
                self.disk.status.warn(format_args!("I/O failed: {error}"));
                Status::IoError
            }
        };
        let written = ticket.close(outcome, status.bytes(), &mut self.tally);
        self.queue.ring.complete(ticket.head, written);
        self.spare.push(transfer);
    }

    fn step_ready(&mut self, cx: &mut Context<'_>) -> bool {
        let inline = self.disk.store.backing.as_ref().is_some_and(|backing| backing.in_memory);
        let count = self.ready.len();
        let mut started = 0;
        for _ in 0..count {
            let Some(mut transfer) = self.ready.pop_front() else { break };
            started += transfer.step_len();
            if inline {
                transfer.step_inline();
                self.progress(transfer);
            } else {
                cx.submit(transfer);
            }
            if started >= TURN_BYTES {
                break;
            }
        }
        count > 0
    }
}

impl Task for RequestQueue {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        let worked = self.admit_batch() | self.step_ready(cx);
        self.queue.publish();
        self.tally.flush(&self.disk.counters);
        worked
    }

    fn park(&mut self) -> bool {
        // With no room, it is a completion that we wait for, and that wakes us.
        self.room() == 0 || self.queue.park()
    }

    fn unpark(&mut self) {
        self.queue.unpark();
    }

    fn readable(&mut self, _: u64) {
        self.queue.count_kicks();
    }

    fn transferred(&mut self, transfer: Box<Transfer>) {
        self.progress(transfer);
    }

    fn wind_down(&mut self) -> bool {
        self.winding_down = true;
        self.in_flight() == 0
    }
}
