//! One poller's part in the receiving side of a guest's port: it picks a queue for each frame, and
//! serves those queues that live here.

use std::sync::Arc;
use std::time::Instant;

use gangway_packet::{Offload, flow_hash};
use gangway_session::Virtqueue;

use super::queue::RxQueue;
use super::state::{QueueState, RxState};
use crate::counters::Tally;
use crate::egress::need::Need;
use crate::frame::Frame;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Here { position: usize },
    Elsewhere { forwarder: usize, pair: usize },
}

pub(crate) struct Receiver {
    pub(crate) state: Arc<RxState>,
    forwarder: usize,
    /// Each with the state that the other pollers were last told.
    pub(super) queues: Vec<(RxQueue, QueueState)>,
    /// The queues that get frames, in the same order on every poller.
    pub(super) targets: Vec<Target>,
    /// The version of `state` that `targets` and the queues' rules follow.
    version: u64,
    /// The queue of the last frame, and whether the one before went there too.
    pub(super) recent: usize,
    pub(super) is_steady: bool,
}

impl Receiver {
    pub(crate) fn new(state: Arc<RxState>, forwarder: usize) -> Self {
        let pairs = state.pair_count();
        Self {
            state,
            forwarder,
            queues: Vec::new(),
            targets: Vec::with_capacity(pairs),
            version: 0,
            recent: 0,
            is_steady: false,
        }
    }

    /// `fresh` is the ring's queue, unless that is here already.
    pub(crate) fn attach(
        &mut self,
        ring: Virtqueue,
        fresh: Option<RxQueue>,
        now: Instant,
        tally: &mut Tally,
    ) {
        self.queues.extend(fresh.map(|queue| (queue, QueueState::Absent)));
        if let Some(position) = self.position(ring.index() / 2) {
            self.queues[position].0.attach(ring);
        }
        self.version = 0;
        // The other pollers learn of the queue before its VMM hears that it runs.
        self.settle(now, tally);
    }

    pub(crate) fn detach(&mut self, pair: usize, tally: &mut Tally) -> Option<Virtqueue> {
        let position = self.position(pair)?;
        self.queues[position].0.detach(tally)
    }

    /// Hands the queue back, so that its memory is not freed on a poller.
    pub(crate) fn remove(&mut self, pair: usize, tally: &mut Tally) -> Option<RxQueue> {
        let (mut queue, _) = self.queues.swap_remove(self.position(pair)?);
        queue.flush(tally);
        tally.rx_dropped_offline += queue.waiting_frames() as u64;
        self.state.set_state(pair, QueueState::Absent);
        Some(queue)
    }

    pub(crate) fn kicked(&mut self, pair: usize) {
        if let Some(position) = self.position(pair) {
            self.queues[position].0.kicked();
        }
    }

    #[inline]
    fn position(&self, pair: usize) -> Option<usize> {
        self.queues.iter().position(|(queue, _)| queue.pair == pair)
    }

    #[inline(always)]
    fn refresh(&mut self, tally: &mut Tally) {
        if self.version != self.state.version() {
            self.follow_change(tally);
        }
    }

    #[cold]
    fn follow_change(&mut self, tally: &mut Tally) {
        self.version = self.state.version();
        let mut targets = std::mem::take(&mut self.targets);
        let target = |pair| match self.state.forwarder_of(pair) {
            forwarder if forwarder == self.forwarder => {
                Some(Target::Here { position: self.position(pair)? })
            }
            forwarder => Some(Target::Elsewhere { forwarder, pair }),
        };
        targets.clear();
        targets.extend(self.state.pairs_that_are(QueueState::InUse).filter_map(target));
        if targets.is_empty() {
            // Until the guest uses any queue, frames wait at the first.
            targets.extend(self.state.pairs_that_are(QueueState::Unused).find_map(target));
        }
        self.targets = targets;
        // Flows may move to other queues now, and must leave nothing behind.
        for (queue, _) in &mut self.queues {
            queue.flush(tally);
            queue.follow_rules(&self.state, tally);
        }
    }

    /// `None` if no queue runs.
    #[inline(always)]
    pub(crate) fn steer(&mut self, frame: &Frame<'_>, tally: &mut Tally) -> Option<Target> {
        self.refresh(tally);
        self.target(|| flow_hash(frame.head))
    }

    #[inline(always)]
    pub(super) fn target(&self, hash: impl FnOnce() -> u32) -> Option<Target> {
        match *self.targets {
            [] => None,
            [only] => Some(only),
            ref several => {
                Some(several[((u64::from(hash()) * several.len() as u64) >> 32) as usize])
            }
        }
    }

    /// Finds the queue that another poller has steered a frame to.
    #[inline]
    pub(crate) fn locate(&mut self, pair: usize, tally: &mut Tally) -> Option<usize> {
        self.refresh(tally);
        self.position(pair)
    }

    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        position: usize,
        frame: &Frame<'_>,
        now: Instant,
        tally: &mut Tally,
    ) {
        self.is_steady = std::mem::replace(&mut self.recent, position) == position;
        self.queues[position].0.receive(frame, now, tally);
    }

    #[inline]
    pub(crate) fn settle(&mut self, now: Instant, tally: &mut Tally) -> Need {
        self.refresh(tally);
        let mut need = Need::default();
        for (queue, told) in &mut self.queues {
            queue.settle(now, &mut need, tally);
            if queue.state() != *told {
                *told = queue.state();
                self.state.set_state(queue.pair, *told);
            }
        }
        need
    }

    /// Whether the guest is known here to take such a frame as it is.
    pub(crate) fn takes(&self, offload: &Offload) -> bool {
        self.queues.first().is_some_and(|(queue, _)| queue.ring.capabilities.cover(offload))
    }

    pub(crate) fn park(&mut self) -> bool {
        self.queues.iter_mut().all(|(queue, _)| queue.park())
    }

    pub(crate) fn unpark(&mut self) {
        self.queues.iter_mut().for_each(|(queue, _)| queue.unpark());
    }
}
