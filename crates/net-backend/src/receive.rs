//! The receiving side of a guest's port: picks a queue for each frame, and merges segments.

use std::time::Instant;

use gangway_reassembly::{Coalescer, Output, Verdict, flow_hash};
use gangway_session::{Features, Virtqueue};

use crate::Tally;
use crate::frame::Frame;
use crate::header::Capabilities;
use crate::rx_ring::RxRing;

/// One receive queue. It outlasts the brief detachments of its ring.
pub(crate) struct RxQueue {
    index: usize,
    ring: RxRing,
    coalescer: Option<Coalescer>,
    /// The guest has posted a buffer. A VMM may enable queues that the guest never uses.
    in_use: bool,
}

impl RxQueue {
    pub(crate) fn new(index: usize, negotiated: Features, coalesce: bool) -> Self {
        let ring = RxRing::new(negotiated);
        let Capabilities { tso4, tso6, .. } = ring.capabilities;
        let coalescer = (coalesce && (tso4 || tso6)).then(|| Coalescer::new(tso4, tso6));
        Self { index, ring, coalescer, in_use: false }
    }

    #[inline]
    fn receive(&mut self, frame: &Frame<'_>, now: Instant, tally: &mut Tally) {
        if let Some(coalescer) = &mut self.coalescer
            && coalescer
                .push(now, frame.offload, frame, |held| release(held, &mut self.ring, tally))
                == Verdict::Taken
        {
            return;
        }
        self.ring.deliver(frame, tally);
    }

    fn is_broken(&self) -> bool {
        self.ring.queue.as_ref().is_some_and(Virtqueue::is_broken)
    }

    fn awaits_buffers(&self) -> bool {
        !self.in_use || self.ring.waiting_frames() > 0
    }

    fn holds_segments(&self) -> bool {
        self.coalescer.as_ref().is_some_and(|coalescer| !coalescer.is_empty())
    }
}

fn release(held: Output<'_>, ring: &mut RxRing, tally: &mut Tally) {
    if held.segments > 1 {
        tally.merged_frames += 1;
        tally.merged_segments += u64::from(held.segments);
    }
    ring.deliver(&Frame::private(held.offload, held.frame), tally);
}

/// What a receiver needs of the switch next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Nothing,
    /// Another look, once the guest has posted buffers.
    Buffers,
    /// Another look right away.
    Time,
}

#[derive(Default)]
pub(crate) struct Receiver {
    /// Sorted by index.
    queues: Vec<RxQueue>,
    /// The positions in `queues` that get frames.
    targets: Vec<usize>,
}

impl Receiver {
    pub(crate) fn add(&mut self, queue: RxQueue) {
        self.queues.insert(self.queues.partition_point(|other| other.index < queue.index), queue);
        self.retarget();
    }

    /// Hands the queue back, so that its memory is not freed on a poller.
    pub(crate) fn remove(&mut self, index: usize, tally: &mut Tally) -> Option<RxQueue> {
        let queue = self.queues.remove(self.queues.iter().position(|queue| queue.index == index)?);
        tally.rx_dropped_offline += queue.ring.waiting_frames() as u64;
        self.retarget();
        Some(queue)
    }

    pub(crate) fn attach(&mut self, mut ring: Virtqueue) {
        ring.unpark();
        if let Some(queue) = self.find(ring.index()) {
            queue.ring.queue = Some(ring);
        }
        self.retarget();
    }

    pub(crate) fn detach(&mut self, index: usize, tally: &mut Tally) -> Option<Virtqueue> {
        let queue = self.find(index)?;
        if let Some(coalescer) = &mut queue.coalescer {
            coalescer.flush_all(|held| release(held, &mut queue.ring, tally));
        }
        let mut ring = queue.ring.queue.take()?;
        ring.publish();
        Some(ring)
    }

    pub(crate) fn count_kicks(&mut self, index: usize) {
        if let Some(ring) = self.find(index).and_then(|queue| queue.ring.queue.as_ref()) {
            ring.count_kicks();
        }
    }

    fn find(&mut self, index: usize) -> Option<&mut RxQueue> {
        self.queues.iter_mut().find(|queue| queue.index == index)
    }

    /// Until the guest uses any queue, frames wait at the first.
    fn retarget(&mut self) {
        let mut healthy = self.queues.iter().enumerate().filter(|(_, queue)| !queue.is_broken());
        self.targets.clear();
        self.targets.extend(
            healthy.clone().filter(|(_, queue)| queue.in_use).map(|(position, _)| position),
        );
        if self.targets.is_empty() {
            self.targets.extend(healthy.next().map(|(position, _)| position));
        }
    }

    #[inline]
    pub(crate) fn receive(&mut self, frame: &Frame<'_>, now: Instant, tally: &mut Tally) {
        let position = match *self.targets {
            [] => return tally.rx_dropped_offline += 1,
            [only] => only,
            ref several => several[flow_hash(frame.head) as usize % several.len()],
        };
        self.queues[position].receive(frame, now, tally);
    }

    /// Delivers what is due or has waited, and shows the guest all that is new.
    pub(crate) fn settle(&mut self, now: Instant, tally: &mut Tally) -> Need {
        let (mut need, mut targets_changed) = (Need::Nothing, false);
        for (position, queue) in self.queues.iter_mut().enumerate() {
            if !queue.in_use && queue.ring.has_buffers() {
                (queue.in_use, targets_changed) = (true, true);
            }
            let drained = queue.ring.drain(tally);
            if let Some(coalescer) = &mut queue.coalescer {
                coalescer.flush_due(now, |held| release(held, &mut queue.ring, tally));
            }
            if let Some(ring) = &mut queue.ring.queue {
                ring.publish();
            }
            targets_changed |= queue.is_broken() && self.targets.contains(&position);
            if drained || queue.holds_segments() {
                need = Need::Time;
            } else if queue.awaits_buffers() {
                need = need.max(Need::Buffers);
            }
        }
        if targets_changed {
            self.retarget();
        }
        need
    }

    /// Kicks for receive buffers are of use only while something waits for one.
    pub(crate) fn park(&mut self) -> bool {
        let waiting = self.queues.iter_mut().filter(|queue| queue.awaits_buffers());
        waiting.filter_map(|queue| queue.ring.queue.as_mut()).all(Virtqueue::park)
    }

    pub(crate) fn unpark(&mut self) {
        self.queues
            .iter_mut()
            .filter_map(|queue| queue.ring.queue.as_mut())
            .for_each(Virtqueue::unpark);
    }
}
