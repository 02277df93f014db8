//! What snapshots and moves share: the pieces of a copy, and its pace.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gangway_poll::{Cost, Meter, Pool};
use gangway_qcow2::{Aligned, Medium};
use rustix::time::{ClockId, clock_gettime};

use super::Subject;
use crate::store::ImageFile;
use crate::tracker::Tracker;

/// A write of the guest's may have to wait for one piece.
const PIECE_LEN: u64 = 1 << 20;
/// The smallest hole that a file system has.
const BLOCK_LEN: usize = 4096;
/// The guest's requests take turns with the copy at the rate limit, and so wait for no more than this.
const INSTALMENT: u64 = 32 << 10;
/// One long sync at the end would hold up all writes to that store, the guest's too.
const SYNC_LEN: u64 = 8 << 20;
const NAP: Duration = Duration::from_micros(200);

pub(super) struct Copier<'a> {
    subject: &'a Subject,
    pub(super) tracker: Arc<Tracker>,
    buffer: Aligned,
    target: &'a ImageFile,
    unsynced: u64,
    meter: Meter,
    /// This thread's, at the last charge.
    cpu_time: Duration,
    /// The bytes that `bandwidth` has yet to be charged, and when it lets the last instalment pass.
    unpaid: u64,
    paid_at: Instant,
    /// The present piece was begun for a guest that waits.
    is_urgent: bool,
}

impl<'a> Copier<'a> {
    pub(super) fn new(
        subject: &'a Subject,
        tracker: Arc<Tracker>,
        target: &'a ImageFile,
        pollers: &Pool,
    ) -> Self {
        let meter = Meter::new(pollers, Arc::clone(&subject.disk.status.account));
        Self {
            subject,
            tracker,
            buffer: Aligned::new(PIECE_LEN as usize),
            target,
            unsynced: 0,
            meter,
            cpu_time: cpu_time(),
            unpaid: 0,
            paid_at: Instant::now(),
            is_urgent: false,
        }
    }

    pub(super) fn may_unmap(&self) -> bool {
        self.subject.disk.options.discard
    }

    /// The first chunks of `next`, and whether they lie in its leading hole.
    pub(super) fn piece(&self, next: Range<u64>, hole_len: u64) -> (Range<u64>, bool) {
        let chunk_len = self.tracker.chunk_len;
        let hole_len = hole_len / chunk_len * chunk_len;
        let len = if hole_len > 0 { hole_len } else { PIECE_LEN.max(chunk_len) };
        (next.start..next.end.min(next.start.saturating_add(len)), hole_len > 0)
    }

    /// Reads `bytes`, and shows `write` each run of blocks, with whether it is all zeroes.
    pub(super) fn copy(
        &mut self,
        bytes: Range<u64>,
        read: impl Fn(u64, &mut [u8]) -> io::Result<()>,
        write: impl Fn(u64, &[u8], bool) -> io::Result<()>,
    ) -> io::Result<()> {
        for start in bytes.clone().step_by(PIECE_LEN as usize) {
            let part = &mut self.buffer[..PIECE_LEN.min(bytes.end - start) as usize];
            read(start, part)?;
            let are_zero: Vec<bool> =
                part.chunks(BLOCK_LEN).map(|it| *it == [0; BLOCK_LEN][..it.len()]).collect();
            let mut done = 0;
            for run in are_zero.chunk_by(|a, b| a == b) {
                let end = part.len().min(done + run.len() * BLOCK_LEN);
                write(start + done as u64, &part[done..end], run[0])?;
                self.unsynced += if run[0] { 0 } else { (end - done) as u64 };
                done = end;
            }
        }
        if self.unsynced >= SYNC_LEN {
            self.unsynced = 0;
            self.target.sync()?;
        }
        Ok(())
    }

    /// Counts a piece, and waits for the tenant's share and the disk's `bandwidth`, unless the guest is waiting.
    pub(super) fn pace(&mut self, piece: &Range<u64>, is_hole: bool) -> io::Result<()> {
        let (Subject { disk, operation }, len) = (self.subject, piece.end - piece.start);
        operation.note_copy(len)?;
        let before = std::mem::replace(&mut self.cpu_time, cpu_time());
        self.meter.charge(self.cpu_time - before);
        self.unpaid += if is_hole || self.is_urgent { 0 } else { len };
        loop {
            let now = Instant::now();
            self.is_urgent = self.tracker.is_awaited() || operation.traffic.is_held();
            let must_wait = now < self.paid_at || self.meter.is_overdrawn();
            if self.is_urgent || !must_wait && self.unpaid == 0 {
                return Ok(());
            } else if must_wait {
                sleep(NAP);
                operation.ensure_running()?;
            } else {
                let size = self.unpaid.min(INSTALMENT);
                self.paid_at = disk.throttle.charge(Cost { count: 0, size }, now);
                self.unpaid -= size;
            }
        }
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
