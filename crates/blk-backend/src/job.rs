//! A request's way through the store: its claim, its calls, and its sync.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use gangway_poll::{Call, Start, Transfer};
use rustix::io::Errno;

use crate::claims::ClaimId;
use crate::cursor::{Cursor, Method};
use crate::request::{Kind, Work};
use crate::retry::Lack;
use crate::syncs::{SyncTicket, SyncTurn};
use crate::{Image, OnFull, Tally};

pub(crate) enum Next {
    /// Make this call on the poller's thread.
    Inline(Call),
    Submit(Call, Start),
    /// Ask again once the waker has been used.
    Wait,
    /// The last call has done no harm, and can be made again in a while.
    Retry(Lack),
    Done(Result<(), Errno>),
}

enum Stage {
    Claiming(ClaimId),
    Calling,
    Syncing(SyncTicket),
    Done(Result<(), Errno>),
}

pub(crate) struct Job {
    stage: Stage,
    cursor: Cursor,
    claim: Option<ClaimId>,
    must_sync: bool,
    waits_for_room: bool,
    /// The last call, and where it began.
    call: (Call, Start),
    has_begun: bool,
    /// Why the last call must be made again.
    lack: Option<Lack>,
    /// A call has been refused for having to wait.
    needs_helper: bool,
}

impl Job {
    /// With `durable`, a change to the image counts as done only after a sync.
    #[inline]
    pub(crate) fn new(work: &Work, durable: bool, on_full: OnFull, image: &Image) -> Self {
        let method = match work.kind {
            Kind::Read | Kind::Flush => Method::Read,
            Kind::Write => Method::Write,
            Kind::Zero { unmap: true } => Method::PunchHole,
            Kind::Zero { unmap: false } => Method::ZeroRange,
            Kind::Discard if image.geometry.is_device => Method::Discard,
            Kind::Discard => Method::DiscardByHole,
        };
        let claim = (image.geometry.coarse_block_len())
            .filter(|_| method != Method::Read)
            .map(|block_len| image.claims.make(work.bytes.clone(), block_len));
        Self {
            stage: claim.map_or(Stage::Calling, Stage::Claiming),
            cursor: Cursor::new(method, work.bytes.clone(), image.tail()),
            claim,
            must_sync: match work.kind {
                Kind::Read | Kind::Discard => false,
                Kind::Write | Kind::Zero { .. } => durable,
                Kind::Flush => !image.read_only,
            },
            // A discard is only a hint, and those behind it may be the ones that make room.
            waits_for_room: on_full == OnFull::Wait && work.kind != Kind::Discard,
            call: (Call::Sync, Start::OnPoller),
            has_begun: false,
            lack: None,
            needs_helper: false,
        }
    }

    #[inline]
    pub(crate) fn next(&mut self, transfer: &mut Transfer, image: &Image, waker: &Waker) -> Next {
        if let Some(lack) = self.lack.take() {
            return Next::Retry(lack);
        }
        loop {
            match self.stage {
                Stage::Claiming(id) if !image.claims.is_granted(id, waker) => return Next::Wait,
                Stage::Claiming(_) => self.stage = Stage::Calling,
                Stage::Calling => match self.cursor.next_call(transfer, &image.geometry) {
                    Some(call) => return self.route(call, transfer, image),
                    None => self.end_calls(Ok(()), image),
                },
                Stage::Syncing(ticket) => match image.syncs.ask(ticket, waker) {
                    SyncTurn::Lead => return self.route(Call::Sync, transfer, image),
                    SyncTurn::Wait => return Next::Wait,
                    SyncTurn::Done(outcome) => return Next::Done(outcome),
                },
                Stage::Done(outcome) => return Next::Done(outcome),
            }
        }
    }

    /// io_uring's first attempt at a call is meant not to wait. But a file system can wait in it all
    /// the same: for its journal, its metadata, or room in its device's queue.
    #[inline]
    fn route(&mut self, call: Call, transfer: &mut Transfer, image: &Image) -> Next {
        self.has_begun = true;
        let in_tail = call != Call::Sync && self.cursor.is_in_tail();
        transfer.use_file(image.file(in_tail));
        let store = &image.geometry;
        let start = match call {
            _ if store.in_memory => {
                self.call = (call, Start::OnPoller);
                return Next::Inline(call);
            }
            _ if store.on_fuse => Start::OnThread,
            _ if self.needs_helper => Start::OnHelper,
            Call::Read { .. } | Call::Write { .. } if store.is_device && store.direct.is_some() => {
                Start::OnPoller
            }
            // Even a read that only looks in the cache starts read-ahead when it misses.
            Call::Read { .. } if store.direct.is_none() && image.awaited.load(Relaxed) == 0 => {
                Start::OnPoller
            }
            _ => Start::OnHelper,
        };
        self.call = (call, start);
        if self.awaits_device() {
            image.awaited.fetch_add(1, Relaxed);
        }
        Next::Submit(call, start)
    }

    #[inline]
    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun
    }

    #[inline]
    pub(crate) fn has_moved_all(&self) -> bool {
        self.cursor.is_done()
    }

    /// Whether the last call could take up a thread.
    #[inline]
    pub(crate) fn has_helper(&self) -> bool {
        self.call.1 != Start::OnPoller
    }

    #[inline]
    fn awaits_device(&self) -> bool {
        self.call.1 == Start::OnHelper && (self.needs_helper || self.call.0 == Call::Sync)
    }

    /// Takes in the result of the last call.
    #[inline]
    pub(crate) fn record(
        &mut self,
        result: Result<usize, Errno>,
        transfer: &mut Transfer,
        image: &Image,
        tally: &mut Tally,
    ) {
        if self.awaits_device() {
            image.awaited.fetch_sub(1, Relaxed);
        }
        match (self.call, result) {
            // No thread could be had, so the store was never asked.
            ((call, Start::OnHelper | Start::OnThread), Err(Errno::CANCELED)) => {
                if call == Call::Sync {
                    image.syncs.withdraw();
                }
                self.lack = Some(Lack::Thread);
            }
            // Even for lack of room: the kernel has dropped what it could not write back.
            ((Call::Sync, _), _) => {
                tally.syncs += 1;
                image.syncs.finish(result.map(drop));
            }
            (_, Err(Errno::INTR)) => {}
            (_, Err(Errno::NOSPC | Errno::DQUOT)) if self.waits_for_room => {
                self.lack = Some(Lack::Room);
            }
            ((Call::Read { .. } | Call::Write { .. }, _), Err(Errno::OPNOTSUPP))
            | (_, Err(Errno::AGAIN))
                if !self.needs_helper =>
            {
                self.needs_helper = true;
            }
            ((call, _), _) => {
                if let Err(error) = self.cursor.record(call, result, transfer) {
                    self.end_calls(Err(error), image);
                }
            }
        }
    }

    /// It must have no call under way.
    #[inline]
    pub(crate) fn release_claim(&mut self, image: &Image) {
        if let Some(id) = self.claim.take() {
            image.claims.release(id);
        }
    }

    #[inline]
    fn end_calls(&mut self, outcome: Result<(), Errno>, image: &Image) {
        self.release_claim(image);
        self.stage = match outcome {
            Ok(()) if self.must_sync => Stage::Syncing(image.syncs.ticket()),
            _ => Stage::Done(outcome),
        };
    }
}
