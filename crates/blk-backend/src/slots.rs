//! A queue's requests in flight. All queues of a disk draw on one allowance of them, because each
//! can take a buffer. Those that are busy get equal parts of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_poll::Transfer;
use gangway_vring::{GuestBytes, Lease, Receipt};
use slab::Slab;

use crate::Image;
use crate::allowance::Allowance;
use crate::clock::Times;
use crate::job::Job;
use crate::request::Work;

const MAX_FOR_QUEUE: usize = 256;
/// Beyond this, a queue may still have one, so that its own completion is what it waits for.
const MAX_FOR_DISK: usize = 2 * MAX_FOR_QUEUE;

pub(crate) struct Slot {
    pub(crate) receipt: Option<Receipt>,
    pub(crate) times: Times,
    /// Counts the queue's requests in the order of the ring.
    pub(crate) serial: u64,
    pub(crate) work: Work,
    pub(crate) job: Job,
    pub(crate) status: Lease,
}

pub(crate) struct Slots {
    /// Keyed by the tags of the transfers.
    pub(crate) all: Slab<Slot>,
    #[expect(clippy::vec_box, reason = "the kernel needs a transfer to stay in one place")]
    spare: Vec<Box<Transfer>>,
    of_disk: Arc<Allowance>,
    /// It has had a request since it was last idle for long.
    is_busy: bool,
    /// How many it may have, as of the last batch.
    share: usize,
    admitted: u64,
}

impl Slots {
    pub(crate) fn new(of_disk: Arc<Allowance>) -> Self {
        Self {
            all: Slab::new(),
            spare: Vec::new(),
            of_disk,
            is_busy: false,
            share: MAX_FOR_QUEUE,
            admitted: 0,
        }
    }

    pub(crate) fn are_idle(&self) -> bool {
        self.all.len() == self.spare.len()
    }

    pub(crate) fn oldest_admission(&self) -> Option<u64> {
        let unanswered = self.all.iter().filter(|(_, slot)| slot.receipt.is_some());
        unanswered.map(|(_, slot)| slot.times.admitted).min()
    }

    /// Call it before a batch.
    #[inline]
    pub(crate) fn update_share(&mut self) {
        if !std::mem::replace(&mut self.is_busy, true) {
            self.of_disk.busy_queues.fetch_add(1, Relaxed);
        }
        self.share =
            (MAX_FOR_DISK / self.of_disk.busy_queues.load(Relaxed)).clamp(1, MAX_FOR_QUEUE);
    }

    #[inline]
    pub(crate) fn have_room(&self) -> bool {
        self.all.len() - self.spare.len() < self.share
            && (!self.spare.is_empty()
                || self.all.is_empty()
                || self.of_disk.slots.load(Relaxed) < MAX_FOR_DISK)
    }

    #[inline]
    pub(crate) fn occupy(
        &mut self,
        (work, job): (Work, Job),
        status: GuestBytes<'_>,
        image: &Image,
    ) -> Box<Transfer> {
        let transfer = match self.spare.pop() {
            Some(transfer) => {
                let slot = &mut self.all[transfer.tag];
                (slot.work, slot.job) = (work, job);
                transfer
            }
            None => {
                self.of_disk.slots.fetch_add(1, Relaxed);
                let tag = self.all.insert(Slot {
                    receipt: None,
                    times: Times::default(),
                    serial: 0,
                    work,
                    job,
                    status: Lease::default(),
                });
                Transfer::new(Arc::clone(image.file.handle(false)), tag)
            }
        };
        self.admitted += 1;
        let slot = &mut self.all[transfer.tag];
        slot.serial = self.admitted;
        slot.status.hold(status);
        transfer
    }

    #[inline]
    pub(crate) fn vacate(&mut self, transfer: Box<Transfer>) {
        if self.all.len() > self.share {
            self.free(&transfer);
        } else {
            self.spare.push(transfer);
        }
    }

    /// For an idle moment: frees spare slots until another queue could have all that it may.
    pub(crate) fn trim(&mut self) {
        while self.of_disk.slots.load(Relaxed) > MAX_FOR_DISK - MAX_FOR_QUEUE
            && let Some(transfer) = self.spare.pop()
        {
            self.free(&transfer);
        }
        if self.are_idle() && std::mem::take(&mut self.is_busy) {
            self.of_disk.busy_queues.fetch_sub(1, Relaxed);
        }
    }

    /// Spare ones would keep the image's file open.
    pub(crate) fn free_spares(&mut self) {
        while let Some(transfer) = self.spare.pop() {
            self.free(&transfer);
        }
    }

    fn free(&mut self, transfer: &Transfer) {
        self.all.remove(transfer.tag);
        self.of_disk.slots.fetch_sub(1, Relaxed);
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.of_disk.slots.fetch_sub(self.all.len(), Relaxed);
        self.of_disk.busy_queues.fetch_sub(self.is_busy.into(), Relaxed);
    }
}
