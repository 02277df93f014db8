//! One receive queue: a coalescer in front of a ring. It outlasts the brief detachments of that ring.

use std::time::Instant;

use gangway_reassembly::{Coalescer, Verdict};
use gangway_session::{Features, Virtqueue};

use super::merge::RingSink;
use super::ring::RxRing;
use super::state::{QueueState, RxState};
use crate::counters::Tally;
use crate::egress::need::Need;
use crate::frame::Frame;

pub(crate) struct RxQueue {
    pub(super) pair: usize,
    pub(super) ring: RxRing,
    pub(super) coalescer: Option<Box<Coalescer>>,
    /// The guest has posted a buffer.
    in_use: bool,
    /// It is not in use, and no kick is sure to tell us when that changes.
    needs_look: bool,
}

impl RxQueue {
    pub(crate) fn new(pair: usize, negotiated: Features, state: &RxState) -> Self {
        let ring = RxRing::new(negotiated);
        let mut queue = Self { pair, ring, coalescer: None, in_use: false, needs_look: false };
        queue.follow_rules(state, &mut Tally::default());
        queue
    }

    #[inline]
    pub(super) fn state(&self) -> QueueState {
        match &self.ring.queue {
            Some(ring) if ring.is_broken() => QueueState::Absent,
            _ if self.in_use => QueueState::InUse,
            _ => QueueState::Unused,
        }
    }

    pub(super) fn waiting_frames(&self) -> usize {
        self.ring.waiting_frames()
    }

    pub(super) fn attach(&mut self, ring: Virtqueue) {
        self.ring.queue = Some(ring);
        self.needs_look = !self.in_use;
        self.unpark();
    }

    pub(super) fn detach(&mut self, tally: &mut Tally) -> Option<Virtqueue> {
        self.flush(tally);
        self.ring.queue.take()
    }

    pub(super) fn flush(&mut self, tally: &mut Tally) {
        if let Some(coalescer) = &mut self.coalescer {
            coalescer.flush_all(&mut RingSink { ring: &mut self.ring, tally, now: Instant::now() });
        }
    }

    /// Only the operator's changes allocate or free a coalescer.
    pub(super) fn follow_rules(&mut self, state: &RxState, tally: &mut Tally) {
        let (takes, rules) = (self.ring.capabilities, state.rules());
        if state.may_merge() && takes.checksum && (takes.tso4 || takes.tso6) {
            let coalescer =
                self.coalescer.get_or_insert_with(|| Box::new(Coalescer::new(takes, rules)));
            coalescer.set_rules(
                rules,
                &mut RingSink { ring: &mut self.ring, tally, now: Instant::now() },
            );
        } else {
            self.flush(tally);
            self.coalescer = None;
        }
    }

    #[inline(always)]
    pub(super) fn receive(&mut self, frame: &Frame<'_>, now: Instant, tally: &mut Tally) {
        if let Some(coalescer) = &mut self.coalescer
            && coalescer.push(
                now,
                frame.offload,
                frame,
                &mut RingSink { ring: &mut self.ring, tally, now },
            ) == Verdict::Taken
        {
            return;
        }
        self.ring.deliver(frame, tally);
    }

    /// Delivers what is due or has waited, and shows the guest all that is new.
    #[inline]
    pub(super) fn settle(&mut self, now: Instant, need: &mut Need, tally: &mut Tally) {
        if !self.in_use && (self.needs_look || self.ring.waiting_frames() > 0) {
            self.look_for_buffers();
        }
        let drained = self.ring.drain(tally);
        need.add_time((drained || self.needs_look).then_some(now));
        if let Some(coalescer) = &mut self.coalescer {
            coalescer.flush_due(now, &mut RingSink { ring: &mut self.ring, tally, now });
            need.add_time(coalescer.deadline());
        }
        if let Some(ring) = &mut self.ring.queue {
            ring.publish(now);
            need.add_time(ring.interrupt_due());
        }
        need.buffers |= self.ring.waiting_frames() > 0;
    }

    /// An unused queue is not polled. It keeps its kicks on, and costs nothing until one comes.
    #[cold]
    fn look_for_buffers(&mut self) {
        self.in_use = self.ring.has_buffers();
        self.needs_look = !self.in_use && self.ring.queue.as_mut().is_some_and(|ring| !ring.park());
        self.unpark();
    }

    pub(super) fn kicked(&mut self) {
        self.ring.queue.iter().for_each(Virtqueue::count_kicks);
        self.needs_look = !self.in_use;
    }

    /// Kicks for further buffers are of use only while a frame waits for one.
    pub(super) fn park(&mut self) -> bool {
        self.ring.waiting_frames() == 0 || self.ring.queue.as_mut().is_none_or(Virtqueue::park)
    }

    pub(super) fn unpark(&mut self) {
        if self.in_use {
            self.ring.queue.iter_mut().for_each(Virtqueue::unpark);
        }
    }
}
