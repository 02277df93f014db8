//! The chains that have been checked, and that the device has not taken yet.

use std::ops::Range;
use std::sync::Arc;

use crate::walk::{Head, Walked, Walker};
use crate::{GuestBytes, GuestMemory, RingFeatures};

/// No further chain enters the window once it has this many buffers.
const MAX_SEGMENTS: usize = 4096;

/// One request or buffer from the driver.
pub struct Chain<'a> {
    pub head: Head,
    pub readable: GuestBytes<'a>,
    pub writable: GuestBytes<'a>,
}

pub struct Window {
    pub(crate) walker: Walker,
    /// The window is `chains[front..]`.
    chains: Vec<Walked>,
    front: usize,
}

impl Window {
    pub(crate) fn new(memory: Arc<GuestMemory>, features: RingFeatures) -> Self {
        Self { walker: Walker::new(memory, features), chains: Vec::new(), front: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.chains.len() - self.front
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many entries of the ring the chains take up.
    pub(crate) fn ring_entries(&self) -> usize {
        self.chains[self.front..].iter().map(|chain| usize::from(chain.head.ring_entries)).sum()
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        let stale = self.chains.get(self.front).map(|first| first.start as usize);
        stale.is_none_or(|stale| self.walker.segments.len() - stale < MAX_SEGMENTS)
    }

    /// Adds up to `limit` chains from `next`, and returns how many. A malformed chain is an error
    /// only in a call that adds none, so that the chains before it are served.
    #[inline(always)]
    pub(crate) fn extend<E>(
        &mut self,
        limit: usize,
        mut next: impl FnMut(&mut Walker) -> Result<Option<Walked>, E>,
    ) -> Result<usize, E> {
        self.forget_taken();
        let mut added = 0;
        while added < limit && self.walker.segments.len() < MAX_SEGMENTS {
            match next(&mut self.walker) {
                Ok(Some(chain)) => self.chains.push(chain),
                Err(error) if added == 0 => return Err(error),
                _ => break,
            }
            added += 1;
        }
        Ok(added)
    }

    fn forget_taken(&mut self) {
        self.chains.drain(..self.front);
        self.front = 0;
        let stale =
            self.chains.first().map_or(self.walker.segments.len() as u32, |first| first.start);
        self.walker.segments.drain(..stale as usize);
        for chain in &mut self.chains {
            chain.start -= stale;
            chain.writable_start -= stale;
            chain.end -= stale;
        }
    }

    #[inline(always)]
    pub fn chain(&self, index: usize) -> Option<Chain<'_>> {
        self.chains.get(self.front + index).map(|chain| self.view(chain))
    }

    /// The chains from the one at `index` on.
    #[inline]
    pub fn chains(&self, index: usize) -> impl Iterator<Item = Chain<'_>> {
        let chains = self.chains.get(self.front + index..).unwrap_or_default();
        chains.iter().map(|chain| self.view(chain))
    }

    #[inline(always)]
    fn view(&self, chain: &Walked) -> Chain<'_> {
        Chain {
            head: chain.head,
            readable: self.bytes(chain.start..chain.writable_start, chain.readable_len as usize),
            writable: self.bytes(chain.writable_start..chain.end, chain.writable_len as usize),
        }
    }

    /// The buffers of the chains from the one at `index` on, for as long as each is one readable buffer.
    #[inline(always)]
    pub fn plain_readable(&self, index: usize) -> impl Iterator<Item = GuestBytes<'_>> {
        self.plain(index, |chain| chain.writable_start == chain.end).map(|(_, bytes)| bytes)
    }

    /// Likewise from the first chain on, for as long as each is one writable buffer.
    #[inline(always)]
    pub fn plain_writable(&self) -> impl Iterator<Item = GuestBytes<'_>> {
        self.plain_writable_chains().map(|(_, bytes)| bytes)
    }

    #[inline(always)]
    pub(crate) fn plain_writable_chains(&self) -> impl Iterator<Item = (Head, GuestBytes<'_>)> {
        self.plain(0, |chain| chain.writable_start == chain.start)
    }

    /// The compiler sees that each result is one piece, and drops the loops from the code that uses it.
    #[inline(always)]
    fn plain(
        &self,
        index: usize,
        is_wanted: impl Fn(&Walked) -> bool,
    ) -> impl Iterator<Item = (Head, GuestBytes<'_>)> {
        let chains = self.chains.get(self.front + index..).unwrap_or_default();
        let start = chains.first().map_or(0, |first| first.start as usize);
        let buffers = self.walker.segments.get(start..).unwrap_or_default();
        chains.iter().zip(buffers).map_while(move |(chain, buffer)| {
            let one = std::slice::from_ref(buffer);
            // SAFETY: the walker resolved every segment in its memory.
            let bytes = unsafe { GuestBytes::new(&self.walker.memory, one, buffer.iov_len) };
            (chain.end == chain.start + 1 && is_wanted(chain)).then_some((chain.head, bytes))
        })
    }

    /// Some chains as one run. `None` if there are fewer, or one is partly readable.
    #[inline(always)]
    pub fn writable_run(&self, chains: Range<usize>) -> Option<GuestBytes<'_>> {
        let run = self.chains.get(self.front + chains.start..self.front + chains.end)?;
        let len = run.iter().try_fold(0, |len, chain| {
            (chain.readable_len == 0).then_some(len + chain.writable_len as usize)
        })?;
        Some(self.bytes(run.first()?.start..run.last()?.end, len))
    }

    #[inline(always)]
    fn bytes(&self, segments: Range<u32>, len: usize) -> GuestBytes<'_> {
        // With no panic in it, the compiler drops the half of a chain that a caller ignores.
        let segments = self
            .walker
            .segments
            .get(segments.start as usize..segments.end as usize)
            .unwrap_or_default();
        // SAFETY: the walker resolved every segment in its memory.
        unsafe { GuestBytes::new(&self.walker.memory, segments, len) }
    }

    /// The guest's addresses of the writable buffers in the first `count` chains.
    pub(crate) fn writable_ranges(&self, count: usize) -> impl Iterator<Item = Range<u64>> {
        let Walker { memory, segments, .. } = &self.walker;
        let chains = self.chains[self.front..].iter().take(count);
        chains
            .flat_map(|chain| &segments[chain.writable_start as usize..chain.end as usize])
            .filter_map(|buffer| memory.guest_range(buffer.iov_base.cast(), buffer.iov_len))
    }

    /// Removes up to `count` chains from the front.
    #[inline]
    pub(crate) fn take(&mut self, count: usize) -> &[Walked] {
        let start = self.front;
        self.front += count.min(self.len());
        &self.chains[start..self.front]
    }
}
