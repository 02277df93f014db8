//! A request's way through the store: its claim, its calls, extent by extent, and its sync.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::task::Waker;

use gangway_poll::{Call, Proxy, Start, Transfer};
use gangway_qcow2::{Extent, Place};
use rustix::io::Errno;

use crate::claims::ClaimId;
use crate::cursor::{Cursor, Method};
use crate::request::{Kind, Work};
use crate::retry::Lack;
use crate::store::{Geometry, Qcow2, Zeroes};
use crate::syncs::{SyncTicket, SyncTurn};
use crate::{Image, OnFull, Tally};

/// The most that one call on a qcow2 chain reads or writes, and the most that it erases.
const MAX_CHAIN_LEN: u64 = 1 << 20;
const MAX_CHAIN_ERASURE: u64 = 32 << 20;

static ZEROES: LazyLock<Arc<dyn Proxy>> = LazyLock::new(|| Arc::new(Zeroes));

pub(crate) enum Next {
    /// This call has been made on the poller's thread, with that result.
    Made(Call, Result<usize, Errno>),
    Submit(Call, Start),
    /// Ask again once the waker has been used.
    Wait,
    /// The last call has done no harm, and can be made again in a while.
    Retry(Lack),
    Done(Result<(), Errno>),
}

/// Where the calls on an extent go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    /// To the image's own file, which is 0, or to a backing file.
    Layer(usize),
    Zeroes,
    /// To a thread, for all that takes more of a qcow2 image's metadata than its cache has.
    Chain,
}

enum Stage {
    /// For a copy of the disk.
    Yielding,
    Claiming(ClaimId),
    Calling,
    Syncing(SyncTicket),
    Done(Result<(), Errno>),
}

pub(crate) struct Job {
    stage: Stage,
    kind: Kind,
    /// The bytes of the disk that no extent has covered yet.
    unmapped: Range<u64>,
    /// The present extent: its lane, its bytes there, and how far its calls have come.
    lane: Lane,
    extent: Range<u64>,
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
    /// Its queue has other requests in flight, so a batch is worth its detour.
    pub(crate) has_company: bool,
}

impl Job {
    /// With `durable`, a change to the image counts as done only after a sync.
    #[inline]
    pub(crate) fn new(work: &Work, durable: bool, on_full: OnFull, image: &Image) -> Self {
        let is_change = !matches!(work.kind, Kind::Read | Kind::Flush);
        let claim = (image.file.geometry.coarse_block_len())
            .filter(|_| is_change)
            .map(|block_len| image.claims.make(work.bytes.clone(), block_len));
        Self {
            stage: if is_change { Stage::Yielding } else { Stage::Calling },
            kind: work.kind,
            unmapped: work.bytes.clone(),
            lane: Lane::Layer(0),
            extent: 0..0,
            cursor: Cursor::new(Method::Read, 0..0, 0),
            claim,
            must_sync: match work.kind {
                Kind::Read | Kind::Discard => false,
                Kind::Write | Kind::Zero { .. } => durable,
                Kind::Flush => !image.options.read_only,
            },
            // A discard is only a hint, and those behind it may be the ones that make room.
            waits_for_room: on_full == OnFull::Wait && work.kind != Kind::Discard,
            call: (Call::Sync, Start::OnPoller),
            has_begun: false,
            lack: None,
            needs_helper: false,
            has_company: false,
        }
    }

    #[inline]
    pub(crate) fn next(&mut self, transfer: &mut Transfer, image: &Image, waker: &Waker) -> Next {
        if let Some(lack) = self.lack.take() {
            return Next::Retry(lack);
        }
        loop {
            match self.stage {
                Stage::Yielding => match image.file.tracker() {
                    Some(tracker) if !tracker.may_change(&self.unmapped, waker) => {
                        return Next::Wait;
                    }
                    _ => self.stage = self.claim.map_or(Stage::Calling, Stage::Claiming),
                },
                Stage::Claiming(id) if !image.claims.is_granted(id, waker) => return Next::Wait,
                Stage::Claiming(_) => self.stage = Stage::Calling,
                Stage::Calling => match self.cursor.next_call(transfer, self.geometry(image)) {
                    Some(call) => return self.route(call, transfer, image),
                    None if self.unmapped.is_empty() => self.end_calls(Ok(()), image),
                    None => self.begin_extent(image),
                },
                Stage::Syncing(ticket) => match image.file.syncs.ask(ticket, waker) {
                    SyncTurn::Lead => return self.route(Call::Sync, transfer, image),
                    SyncTurn::Wait => return Next::Wait,
                    SyncTurn::Done(outcome) => return Next::Done(outcome),
                },
                Stage::Done(outcome) => return Next::Done(outcome),
            }
        }
    }

    #[inline]
    fn begin_extent(&mut self, image: &Image) {
        self.end_extent(image);
        let Range { start, end } = self.unmapped;
        let (lane, offset, len) = match &image.qcow2 {
            None => (Lane::Layer(0), start, end - start),
            Some(qcow2) => self.map(qcow2),
        };
        (self.lane, self.extent, self.unmapped.start) = (lane, offset..offset + len, start + len);
        let (tail, can_discard) = match lane {
            Lane::Layer(layer) => (image.layer(layer).tail(), image.file.geometry.is_device),
            Lane::Zeroes | Lane::Chain => (u64::MAX, true),
        };
        let method = match self.kind {
            Kind::Read | Kind::Flush => Method::Read,
            Kind::Write => Method::Write,
            Kind::Zero { unmap: true } => Method::PunchHole,
            Kind::Zero { unmap: false } => Method::ZeroRange,
            Kind::Discard if can_discard => Method::Discard,
            Kind::Discard => Method::DiscardByHole,
        };
        self.cursor = Cursor::new(method, self.extent.clone(), tail);
    }

    /// Returns the next extent's lane, its offset there, and its length.
    #[inline]
    fn map(&self, qcow2: &Qcow2) -> (Lane, u64, u64) {
        let Range { start, end } = self.unmapped;
        match (qcow2.chain.map(start..end), self.kind) {
            (Some(Extent { place: Place::Data { layer, offset }, len }), kind)
                if layer == 0 || kind == Kind::Read =>
            {
                (Lane::Layer(layer), offset, len)
            }
            (Some(Extent { place: Place::Zero, len }), kind) if kind != Kind::Write => {
                (Lane::Zeroes, start, len)
            }
            (_, kind) => {
                let most = if matches!(kind, Kind::Read | Kind::Write) {
                    MAX_CHAIN_LEN
                } else {
                    MAX_CHAIN_ERASURE
                };
                // A discard would skip a cluster that two calls share.
                (Lane::Chain, start, (most - start % most).min(end - start))
            }
        }
    }

    #[inline]
    fn end_extent(&mut self, image: &Image) {
        let extent = std::mem::take(&mut self.extent);
        if std::mem::replace(&mut self.lane, Lane::Layer(0)) == Lane::Layer(0)
            && self.kind != Kind::Read
        {
            image.file.note_change(&extent);
        }
    }

    #[inline]
    fn geometry<'a>(&self, image: &'a Image) -> &'a Geometry {
        match self.lane {
            Lane::Layer(layer) => &image.layer(layer).geometry,
            Lane::Zeroes | Lane::Chain => &Geometry::OF_PROXY,
        }
    }

    /// A call that starts on the poller is meant not to wait. But a file system can wait in it all
    /// the same: for its journal, its metadata, or room in its device's queue.
    #[inline]
    fn route(&mut self, call: Call, transfer: &mut Transfer, image: &Image) -> Next {
        self.has_begun = true;
        let file = match (self.lane, &image.qcow2) {
            (Lane::Layer(layer), _) => image.layer(layer),
            (Lane::Chain, Some(qcow2)) => {
                transfer.use_proxy(qcow2.clone());
                self.call = (call, Start::OnThread);
                return Next::Submit(call, Start::OnThread);
            }
            (Lane::Zeroes | Lane::Chain, _) => {
                transfer.use_proxy(Arc::clone(&ZEROES));
                self.call = (call, Start::OnPoller);
                return Next::Made(call, transfer.call_inline(call));
            }
        };
        let is_in_tail = call != Call::Sync && self.cursor.is_in_tail();
        transfer.use_file(file.handle(is_in_tail));
        let store = &file.geometry;
        let start = match call {
            _ if store.in_memory => {
                self.call = (call, Start::OnPoller);
                return Next::Made(call, transfer.call_inline(call));
            }
            _ if store.on_fuse => Start::OnThread,
            _ if self.needs_helper => Start::OnHelper,
            Call::Read { .. } | Call::Write { .. } if store.is_device && store.direct.is_some() => {
                Start::OnPoller
            }
            Call::Read { .. } | Call::Write { .. }
                if store.direct.is_some() && !is_in_tail && self.has_company =>
            {
                Start::InBatch { store: file.file_system }
            }
            // Even a read that only looks in the cache starts read-ahead when it misses.
            Call::Read { offset, into }
                if store.direct.is_none() && file.awaited.load(Relaxed) == 0 =>
            {
                self.call = (call, Start::OnPoller);
                return Next::Made(call, transfer.read_cached(offset, into));
            }
            _ => Start::OnHelper,
        };
        self.call = (call, start);
        if self.awaits_device() {
            file.awaited.fetch_add(1, Relaxed);
        }
        Next::Submit(call, start)
    }

    #[inline]
    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun
    }

    #[inline]
    pub(crate) fn has_moved_all(&self) -> bool {
        self.cursor.is_done() && self.unmapped.is_empty()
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
        if let (true, Lane::Layer(layer)) = (self.awaits_device(), self.lane) {
            image.layer(layer).awaited.fetch_sub(1, Relaxed);
        }
        match (self.call, result) {
            // No thread could be had, so the store was never asked.
            ((call, start), Err(Errno::CANCELED)) if start != Start::OnPoller => {
                if call == Call::Sync {
                    image.file.syncs.withdraw();
                }
                self.lack = Some(Lack::Thread);
            }
            // Even for lack of room: the kernel has dropped what it could not write back.
            ((Call::Sync, _), _) => {
                tally.syncs += 1;
                image.file.syncs.finish(result.map(drop));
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
    pub(crate) fn abandon(&mut self, image: &Image) {
        self.end_extent(image);
        if let Some(id) = self.claim.take() {
            image.claims.release(id);
        }
    }

    #[inline]
    fn end_calls(&mut self, outcome: Result<(), Errno>, image: &Image) {
        self.abandon(image);
        self.stage = match outcome {
            Ok(()) if self.must_sync => Stage::Syncing(image.file.syncs.ticket()),
            _ => Stage::Done(outcome),
        };
    }
}
