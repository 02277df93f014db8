//! The flows whose segments wait in the coalescer's own memory.

use std::time::Instant;

use gangway_packet::Layout;
use hashbrown::HashTable;
use slab::Slab;

use crate::flow::{Flow, HeldSegments};
use crate::frame::FrameSource;
use crate::merge::Segment;
use crate::sink::Sink;

pub(crate) const MAX_FLOWS: usize = 1024;

pub(crate) struct Flows {
    held: HeldSegments,
    flows: Slab<Flow>,
    /// The flows' numbers by their keys. Two flows with one key would only flush each other, and a
    /// sender cannot aim for that, since the hash has a secret seed.
    table: HashTable<(u64, usize)>,
}

impl Flows {
    pub(crate) fn new() -> Self {
        Self {
            held: HeldSegments::new(),
            flows: Slab::with_capacity(MAX_FLOWS),
            // A table that is at most half full is cleaned in place, and never grows.
            table: HashTable::with_capacity(2 * MAX_FLOWS + 2),
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.flows.len()
    }

    #[inline]
    pub(crate) fn has_room(&self, len: usize) -> bool {
        self.held.has_room(len)
    }

    #[inline]
    pub(crate) fn oldest(&self) -> Option<usize> {
        self.held.oldest_flow()
    }

    #[inline]
    pub(crate) fn find(&self, key: u64) -> Option<usize> {
        self.table.find(key, |entry| entry.0 == key).map(|entry| entry.1)
    }

    #[inline]
    pub(crate) fn get(&self, number: usize) -> &Flow {
        &self.flows[number]
    }

    /// Returns the new flow's number, if there is room for its segment.
    #[inline]
    pub(crate) fn start<F: FrameSource + ?Sized>(
        &mut self,
        key: u64,
        now: Instant,
        first: (Layout, Segment, &F),
    ) -> Option<usize> {
        let number = self.flows.vacant_key();
        self.flows.insert(Flow::start((number, key), now, first, &mut self.held)?);
        self.table.insert_unique(key, (key, number), |entry| entry.0);
        Some(number)
    }

    /// Returns whether the flow could take the segment.
    #[inline]
    pub(crate) fn add<F: FrameSource + ?Sized>(
        &mut self,
        number: usize,
        next: (Layout, Segment, &F),
    ) -> bool {
        self.flows[number].add(number, next, &mut self.held)
    }

    pub(crate) fn release(&mut self, number: usize, sink: &mut impl Sink) {
        let flow = &self.flows[number];
        flow.release(&mut self.held, sink);
        if let Ok(entry) = self.table.find_entry(flow.key, |entry| entry.1 == number) {
            entry.remove();
        }
        self.flows.remove(number);
    }
}
