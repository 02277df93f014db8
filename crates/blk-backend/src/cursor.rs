//! Cuts the work on a range of an image into calls that its store takes, and follows their results.

#[cfg(test)]
mod tests;

use std::ops::Range;

use gangway_poll::{Call, Memory, Scratch, Transfer};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::store::Geometry;

/// The kernel pins or copies all of a call's pages at once, so a huge request must not be one call.
const MAX_STEP_LEN: u64 = 1 << 20;
/// For a call whose data the poller itself moves, while other tenants wait.
pub(crate) const SLICE_LEN: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Read,
    Write,
    /// Where the store lacks one of these three, the next takes over.
    PunchHole,
    ZeroRange,
    WriteZeroes,
    /// Likewise. A discard is a hint, so the last resort is to do nothing.
    Discard,
    DiscardByHole,
}

/// The part of the store that the scratch buffer stands for, and how far the calls on it have come.
struct ScratchSpan {
    bytes: Range<u64>,
    done: usize,
    is_writing: bool,
}

impl ScratchSpan {
    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    fn call(&self) -> Call {
        let offset = self.bytes.start + self.done as u64;
        let memory = Memory::Scratch { start: self.done, end: self.len() };
        match self.is_writing {
            true => Call::Write { offset, from: memory },
            false => Call::Read { offset, into: memory },
        }
    }
}

pub(crate) struct Cursor {
    method: Method,
    left: Range<u64>,
    /// Direct I/O on an image's last, partial block would make the file grow. From here on, calls
    /// go through the cache.
    tail: u64,
    span: Option<ScratchSpan>,
}

impl Cursor {
    #[inline]
    pub(crate) fn new(method: Method, bytes: Range<u64>, tail: u64) -> Self {
        Self { method, left: bytes, tail, span: None }
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.left.is_empty()
    }

    #[inline]
    pub(crate) fn is_in_tail(&self) -> bool {
        self.left.start >= self.tail
    }

    /// `None` once all is done.
    #[inline]
    pub(crate) fn next_call(&mut self, transfer: &mut Transfer, store: &Geometry) -> Option<Call> {
        match (&self.span, self.method) {
            _ if self.left.is_empty() => None,
            (Some(span), _) => Some(span.call()),
            (None, Method::Read | Method::Write | Method::WriteZeroes) => {
                Some(self.copy(self.left.end, transfer, store))
            }
            (None, _) => self.erase(transfer, store),
        }
    }

    /// The first call that reads or writes the bytes up to `end`.
    #[inline]
    fn copy(&mut self, end: u64, transfer: &mut Transfer, store: &Geometry) -> Call {
        let offset = self.left.start;
        let (direct, end) = match self.is_in_tail() {
            true => (None, end),
            false => (store.direct, end.min(self.tail)),
        };
        let block = direct.map_or(1, |direct| direct.block_len);
        let is_cached_read = self.method == Method::Read && direct.is_none() && !store.on_fuse;
        let len = (end - offset).min(if store.in_memory || is_cached_read {
            SLICE_LEN
        } else {
            MAX_STEP_LEN
        });
        // The whole blocks that lie right ahead.
        let limit = if offset & (block - 1) == 0 { len & !(block - 1) } else { 0 } as usize;
        let is_aligned = direct.is_none_or(|direct| {
            limit > 0 && transfer.guest_is_aligned(limit, direct.memory_alignment, block as usize)
        });
        match self.method {
            Method::Read if is_aligned => Call::Read { offset, into: Memory::Guest { limit } },
            Method::Write if is_aligned => Call::Write { offset, from: Memory::Guest { limit } },
            _ => self.open_span(len, limit as u64, block, transfer),
        }
    }

    #[inline(never)]
    fn open_span(&mut self, len: u64, whole: u64, block: u64, transfer: &mut Transfer) -> Call {
        let start = self.left.start / block * block;
        let (end, is_writing) = match self.method {
            Method::Read => ((self.left.start + len).next_multiple_of(block), false),
            _ if whole > 0 => (start + whole, true),
            // A part of a block, whose rest must be fetched first.
            _ => (start + block, false),
        };
        let bytes = start..end.min(start + Scratch::LEN as u64);
        if is_writing {
            self.exchange(&bytes, transfer);
        }
        self.span.insert(ScratchSpan { bytes, done: 0, is_writing }).call()
    }

    /// Copies the request's share of a span into the scratch buffer or, for a read, out of it.
    fn exchange(&self, span: &Range<u64>, transfer: &mut Transfer) {
        let [start, end] =
            [self.left.start, self.left.end.min(span.end)].map(|at| (at - span.start) as usize);
        let (mut guest, scratch) = transfer.both_memories();
        match self.method {
            Method::Read => _ = guest.write(&scratch[start..end]),
            Method::Write => _ = guest.read(&mut scratch[start..end]),
            _ => scratch[start..end].fill(0),
        }
    }

    /// A store erases whole blocks only. The edges are written as zeroes, or left alone.
    #[inline(never)]
    fn erase(&mut self, transfer: &mut Transfer, store: &Geometry) -> Option<Call> {
        let is_hint = matches!(self.method, Method::Discard | Method::DiscardByHole);
        let first = self.left.start.next_multiple_of(store.erase_len);
        let whole = first..self.left.end / store.erase_len * store.erase_len;
        if is_hint {
            self.left = whole;
        } else if whole.is_empty() || first > self.left.start {
            let end = if whole.is_empty() { self.left.end } else { first };
            return Some(self.copy(end, transfer, store));
        }
        let len = self.left.end.saturating_sub(first) / store.erase_len * store.erase_len;
        // The poller makes the calls on tmpfs itself.
        let len = if store.in_memory { len.min(SLICE_LEN) } else { len };
        let mode = match self.method {
            _ if len == 0 => return None,
            Method::Discard => return Some(Call::Discard { offset: first, len }),
            Method::ZeroRange => FallocateFlags::ZERO_RANGE,
            _ => FallocateFlags::PUNCH_HOLE,
        };
        Some(Call::Allocate { offset: first, len, mode: mode | FallocateFlags::KEEP_SIZE })
    }

    /// Takes in the result of the last call. An error ends the work.
    #[inline]
    pub(crate) fn record(
        &mut self,
        call: Call,
        result: Result<usize, Errno>,
        transfer: &mut Transfer,
    ) -> Result<(), Errno> {
        match (call, result) {
            (Call::Allocate { len, .. } | Call::Discard { len, .. }, Ok(_)) => {
                self.left.start += len;
            }
            (
                Call::Allocate { .. } | Call::Discard { .. },
                Err(Errno::OPNOTSUPP | Errno::INVAL),
            ) => {
                self.fall_back();
            }
            (_, Err(error)) => return Err(error),
            // The file has shrunk.
            (_, Ok(0)) => return Err(Errno::NODATA),
            (_, Ok(count)) => match self.span.take() {
                Some(span) => self.advance_span(span, count, transfer)?,
                None => self.advance(count as u64, transfer)?,
            },
        }
        Ok(())
    }

    fn fall_back(&mut self) {
        match self.method {
            Method::PunchHole => self.method = Method::ZeroRange,
            Method::ZeroRange => self.method = Method::WriteZeroes,
            Method::Discard => self.method = Method::DiscardByHole,
            _ => self.left.start = self.left.end,
        }
    }

    #[inline(never)]
    fn advance_span(
        &mut self,
        mut span: ScratchSpan,
        count: usize,
        transfer: &mut Transfer,
    ) -> Result<(), Errno> {
        span.done += count;
        if span.done < span.len() {
            self.span = Some(span);
            return Ok(());
        }
        if !span.is_writing {
            self.exchange(&span.bytes, transfer);
            if self.method != Method::Read {
                self.span = Some(ScratchSpan { done: 0, is_writing: true, ..span });
                return Ok(());
            }
        }
        self.advance(span.bytes.end.min(self.left.end) - self.left.start, transfer)
    }

    #[inline]
    fn advance(&mut self, count: u64, transfer: &mut Transfer) -> Result<(), Errno> {
        self.left.start += count;
        transfer.guest.advance(count as usize);
        if transfer.guest.is_void() { Err(Errno::FAULT) } else { Ok(()) }
    }
}
