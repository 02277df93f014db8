//! Holds TCP segments briefly, to hand them to a guest as one frame.

use std::hash::{BuildHasher, Hasher};
use std::time::Instant;

use foldhash::fast::RandomState;
use gangway_packet::{Capabilities, GsoKind, Layout, Offload, Packet};
use hashbrown::HashTable;
use slab::Slab;

use crate::flow::{Flow, HeldSegments};
use crate::merge::Segment;
use crate::{FrameSource, Pieces, Rules};

const MAX_FLOWS: usize = 1024;

/// A frame that was held, and is now due.
pub struct Output<'a> {
    pub offload: Offload,
    /// The start of the frame, with all its headers.
    pub head: &'a [u8],
    pub tail: Pieces<'a>,
    /// How many segments went into it.
    pub segments: u16,
}

#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// The coalescer has the frame's data, and emits it now or later.
    Taken,
    /// The caller delivers the frame unchanged. Nothing of its flow is still held.
    Pass,
}

/// The coalescer of one receive queue. It allocates only when it is made.
pub struct Coalescer {
    receiver: Capabilities,
    rules: Rules,
    store: HeldSegments,
    flows: Slab<Flow>,
    /// The flows' numbers by their keys. Two flows with one key would only flush each other, and a
    /// sender cannot aim for that, since the hash has a secret seed.
    table: HashTable<(u64, usize)>,
    hasher: RandomState,
}

impl Coalescer {
    pub fn new(receiver: Capabilities, rules: Rules) -> Self {
        Self {
            receiver,
            rules,
            store: HeldSegments::new(),
            flows: Slab::with_capacity(MAX_FLOWS),
            // A table that is at most half full is cleaned in place, and never grows.
            table: HashTable::with_capacity(2 * MAX_FLOWS + 2),
            hasher: RandomState::default(),
        }
    }

    /// What is held under other rules leaves first.
    #[inline]
    pub fn set_rules(&mut self, rules: Rules, emit: impl FnMut(Output<'_>)) {
        if rules != self.rules {
            self.flush_all(emit);
            self.rules = rules;
        }
    }

    /// When [`flush_due`](Self::flush_due) next has something to do.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.store.oldest_flow().map(|oldest| self.flows[oldest].since + self.rules.hold)
    }

    /// Takes in the next frame. Whatever must be delivered before it goes to `emit`.
    #[inline]
    pub fn push<F: FrameSource + ?Sized>(
        &mut self,
        now: Instant,
        offload: Offload,
        frame: &F,
        emit: impl FnMut(Output<'_>),
    ) -> Verdict {
        if self.rules.enabled {
            match Packet::parse(frame.head()) {
                Packet::Tcp(layout)
                    if self.receiver.covers_kind(GsoKind::Tcp(layout.ip.version)) =>
                {
                    return self.push_tcp(now, offload, frame, layout, emit);
                }
                Packet::Obscure => self.flush_all(emit),
                _ => {}
            }
        }
        Verdict::Pass
    }

    fn push_tcp<F: FrameSource + ?Sized>(
        &mut self,
        now: Instant,
        offload: Offload,
        frame: &F,
        layout: Layout,
        mut emit: impl FnMut(Output<'_>),
    ) -> Verdict {
        let segment = Segment::inspect(frame, layout, offload)
            .filter(|segment| self.receiver.ecn || !segment.has_cwr());
        if segment.is_some() {
            while !self.store.has_room(frame.total_len()) && self.flush_oldest(&mut emit) {}
        }

        let mut hasher = self.hasher.build_hasher();
        hasher.write(&frame.head()[layout.ip.addresses()]);
        hasher.write_u32(layout.ports(frame.head()));
        let key = hasher.finish();

        if let Some(&(_, number)) = self.table.find(key, |entry| entry.0 == key) {
            let flow = &mut self.flows[number];
            let added = segment
                .is_some_and(|segment| flow.add(number, (layout, segment, frame), &mut self.store));
            if !added || flow.is_complete(self.rules.max_segments) {
                self.flush(number, &mut emit);
            }
            if added {
                return Verdict::Taken;
            }
        }

        // After a push, or a frame so short that it is padded, the sender has no more to add.
        let Some(first) =
            segment.filter(|first| !first.is_pushed() && first.end(layout) == frame.total_len())
        else {
            return Verdict::Pass;
        };
        if self.flows.len() == MAX_FLOWS {
            self.flush_oldest(&mut emit);
        }
        let number = self.flows.vacant_key();
        let Some(flow) = Flow::start((number, key), now, (layout, first, frame), &mut self.store)
        else {
            return Verdict::Pass;
        };
        self.flows.insert(flow);
        self.table.insert_unique(key, (key, number), |entry| entry.0);
        Verdict::Taken
    }

    /// Emits what has been held long enough.
    #[inline]
    pub fn flush_due(&mut self, now: Instant, mut emit: impl FnMut(Output<'_>)) {
        while self.deadline().is_some_and(|deadline| deadline <= now) {
            self.flush_oldest(&mut emit);
        }
    }

    pub fn flush_all(&mut self, mut emit: impl FnMut(Output<'_>)) {
        while self.flush_oldest(&mut emit) {}
    }

    /// Returns whether anything was held.
    fn flush_oldest(&mut self, emit: &mut impl FnMut(Output<'_>)) -> bool {
        self.store.oldest_flow().map(|oldest| self.flush(oldest, emit)).is_some()
    }

    fn flush(&mut self, number: usize, emit: &mut impl FnMut(Output<'_>)) {
        let flow = &self.flows[number];
        flow.release(&mut self.store, emit);
        if let Ok(entry) = self.table.find_entry(flow.key, |entry| entry.1 == number) {
            entry.remove();
        }
        self.flows.remove(number);
    }
}
