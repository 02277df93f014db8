//! A cursor over scattered guest buffers.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use arrayvec::ArrayVec;
use libc::iovec;

use crate::GuestMemory;
use crate::prefetch::{self, CACHE_LINE};
use crate::summing::Sum;

pub(crate) const NO_BYTES: iovec = iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// The buffers of one system call. Linux puts 64 KiB in no more than 44.
type Pieces = ArrayVec<iovec, 64>;

/// A run of bytes in guest memory. Reading, writing and skipping use it up from the front, and
/// stop short at its end.
#[derive(Clone, Copy)]
pub struct GuestBytes<'a> {
    current: iovec,
    rest: &'a [iovec],
    len: usize,
    pub(crate) memory: &'a Arc<GuestMemory>,
}

impl<'a> GuestBytes<'a> {
    /// # Safety
    ///
    /// Every segment that is not empty must lie in `memory`.
    #[inline]
    pub(crate) unsafe fn new(
        memory: &'a Arc<GuestMemory>,
        segments: &'a [iovec],
        len: usize,
    ) -> Self {
        let (&current, rest) = segments.split_first().unwrap_or((&NO_BYTES, &[]));
        Self { current, rest, len, memory }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes the next contiguous piece, of 1 to `limit` bytes.
    #[inline(always)]
    pub(crate) fn next_piece(&mut self, limit: usize) -> Option<iovec> {
        let limit = limit.min(self.len);
        if limit == 0 {
            return None;
        }
        while self.current.iov_len == 0 {
            self.current = *self.rest.split_off_first()?;
        }
        let piece = iovec { iov_len: limit.min(self.current.iov_len), ..self.current };
        advance(&mut self.current, piece.iov_len);
        self.len -= piece.iov_len;
        Some(piece)
    }

    /// Takes up to `count` bytes, and passes `visit` each piece with the count of bytes before it.
    #[inline(always)]
    fn consume(&mut self, count: usize, mut visit: impl FnMut(usize, *mut u8, usize)) -> usize {
        // The usual case. Kept apart, it lets a copy of a known size become a few moves.
        if count <= self.current.iov_len.min(self.len) && count > 0 {
            visit(0, self.current.iov_base.cast(), count);
            advance(&mut self.current, count);
            self.len -= count;
            return count;
        }
        let mut done = 0;
        while let Some(piece) = self.next_piece(count - done) {
            visit(done, piece.iov_base.cast(), piece.iov_len);
            done += piece.iov_len;
        }
        done
    }

    #[inline]
    pub fn skip(&mut self, count: usize) {
        self.consume(count, |_, _, _| ());
    }

    /// Leaves only the first `count` bytes.
    #[inline(always)]
    #[must_use]
    pub fn truncated(self, count: usize) -> Self {
        Self { len: count.min(self.len), ..self }
    }

    /// Takes the first `count` bytes as a run of their own.
    #[inline]
    pub fn split_front(&mut self, count: usize) -> Self {
        let front = self.truncated(count);
        self.skip(count);
        front
    }

    /// Copies to private memory, and returns how many bytes there were.
    #[inline(always)]
    pub fn read(&mut self, private: &mut [u8]) -> usize {
        let count = self.consume(private.len(), |at, guest, len| {
            // SAFETY: the piece is mapped, and `consume` keeps `at + len` within `private`.
            unsafe { ptr::copy_nonoverlapping(guest, private.as_mut_ptr().add(at), len) }
        });
        // The compiler must not serve later reads of `private` from the guest's copy.
        compiler_fence(Ordering::SeqCst);
        count
    }

    /// Copies from private memory, and returns how many bytes there was room for.
    #[inline(always)]
    pub fn write(&mut self, private: &[u8]) -> usize {
        self.consume(private.len(), |at, guest, len| {
            // SAFETY: the piece is mapped, and `consume` keeps `at + len` within `private`.
            unsafe { ptr::copy_nonoverlapping(private.as_ptr().add(at), guest, len) }
        })
    }

    /// Like `write`, but leaves bytes alone that are right already. Their cache line then need not
    /// move to this core and back.
    #[inline(always)]
    pub fn refresh<const N: usize>(&mut self, private: &[u8; N]) {
        let mut present = [0; N];
        let mut rest = *self;
        if rest.read(&mut present) == N && present == *private {
            *self = rest;
        } else {
            self.write(private);
        }
    }

    /// Copies straight from other guest memory.
    #[inline(always)]
    pub fn copy_from(&mut self, mut source: GuestBytes<'_>) {
        self.consume(source.len, |_, to, room| {
            source.consume(room, |at, from, len| {
                // SAFETY: both pieces are mapped, `at + len` is within `room`, and `copy` allows
                // them to overlap.
                unsafe { ptr::copy(from, to.add(at), len) }
            });
        });
    }

    /// Like `write`, and returns the Internet checksum's sum of what it wrote.
    #[inline(always)]
    pub fn write_and_sum(&mut self, private: &[u8]) -> u16 {
        let mut sum = Sum::default();
        self.consume(private.len(), |at, guest, len| {
            // SAFETY: the piece is mapped, and `consume` keeps `at + len` within `private`.
            unsafe { sum.add(at, private.as_ptr().add(at), guest, len) }
        });
        sum.finish()
    }

    /// Like `copy_from`, and returns the Internet checksum's sum of what it wrote.
    #[inline(always)]
    pub fn copy_and_sum(&mut self, mut source: GuestBytes<'_>) -> u16 {
        let (mut sum, mut done) = (Sum::default(), 0);
        while let Some(mut from) = source.next_piece(usize::MAX) {
            while let Some(to) = self.next_piece(from.iov_len) {
                // SAFETY: both pieces are mapped, and `to` is no longer than `from`.
                unsafe { sum.add(done, from.iov_base.cast(), to.iov_base.cast(), to.iov_len) }
                advance(&mut from, to.iov_len);
                done += to.iov_len;
            }
        }
        sum.finish()
    }

    /// Reads one packet from `fd`: its start into `prefix`, then into these bytes, and any rest into
    /// `suffix`. `None`, and nothing is read, if these bytes are too scattered for that.
    #[inline]
    pub fn receive_between(
        self,
        prefix: &mut [u8],
        suffix: &mut [u8],
        fd: BorrowedFd<'_>,
    ) -> Option<io::Result<usize>> {
        let piece =
            |bytes: &mut [u8]| iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut pieces = Pieces::new();
        pieces.push(piece(prefix));
        self.list(&mut pieces)?;
        pieces.try_push(piece(suffix)).ok()?;
        // SAFETY: each entry points into `prefix`, `suffix` or mapped memory.
        let read = unsafe { libc::readv(fd.as_raw_fd(), pieces.as_ptr(), pieces.len() as _) };
        Some(usize::try_from(read).map_err(|_| io::Error::last_os_error()))
    }

    /// Adds these bytes behind a prefix. `None` if there are too many pieces.
    #[inline(always)]
    fn list(mut self, pieces: &mut Pieces) -> Option<()> {
        while let Some(piece) = self.next_piece(usize::MAX) {
            // Neighbours go as one, since the kernel checks and sets up a copy for each.
            match pieces[1..].last_mut() {
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == piece.iov_base => {
                    last.iov_len += piece.iov_len
                }
                _ => pieces.try_push(piece).ok()?,
            }
        }
        Some(())
    }

    /// Writes `prefix` and then these bytes to `fd`, in one system call. `None` if they are too
    /// scattered for that.
    pub fn send_after(self, prefix: &[u8], fd: BorrowedFd<'_>) -> Option<io::Result<usize>> {
        let mut pieces = Pieces::new();
        pieces.push(iovec { iov_base: prefix.as_ptr().cast_mut().cast(), iov_len: prefix.len() });
        self.list(&mut pieces)?;
        // SAFETY: each entry points into `prefix` or mapped memory, which the kernel only reads.
        let sent = unsafe { libc::writev(fd.as_raw_fd(), pieces.as_ptr(), pieces.len() as _) };
        Some(usize::try_from(sent).map_err(|_| io::Error::last_os_error()))
    }

    /// Starts to fetch the first `count` bytes, as far as they are in the first buffer.
    #[inline]
    pub fn prefetch(&self, count: usize) {
        self.for_each_line(0..count, prefetch::for_reading);
    }

    /// Starts to take over some bytes, as far as they are in the first buffer.
    #[inline]
    pub fn prefetch_for_writing(&self, range: Range<usize>) {
        self.for_each_line(range, prefetch::for_writing);
    }

    /// Starts to take over the cache line at the end of the last buffer.
    #[inline]
    pub fn prefetch_last_for_writing(&self) {
        let last = self.rest.last().unwrap_or(&self.current);
        prefetch::for_writing(last.iov_base.wrapping_byte_add(last.iov_len.wrapping_sub(1)).cast());
    }

    #[inline(always)]
    fn for_each_line(&self, range: Range<usize>, visit: impl Fn(*const u8)) {
        let start = self.current.iov_base.addr();
        let mut line = (start + range.start) & !(CACHE_LINE - 1);
        while line < start + range.end.min(self.current.iov_len) {
            visit(self.current.iov_base.with_addr(line).cast());
            line += CACHE_LINE;
        }
    }
}

#[inline]
pub(crate) fn advance(segment: &mut iovec, count: usize) {
    segment.iov_base = segment.iov_base.wrapping_byte_add(count);
    segment.iov_len -= count;
}
