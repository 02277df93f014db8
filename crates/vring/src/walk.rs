//! Turns one descriptor chain into checked host pointers.

use std::sync::Arc;

use libc::iovec;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

use crate::bytes::NO_BYTES;
use crate::descriptor::{DESCRIPTOR_LEN, Descriptor, read_words};
use crate::memory::Span;
use crate::{GuestMemory, RingError, RingFeatures};

/// The most buffers in one chain: QEMU's 1,024, plus a block request's header and status.
const MAX_CHAIN_LEN: u32 = 1026;

/// What it takes to return a chain to the driver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Head {
    pub id: u16,
    /// How many entries of the ring's own table the chain takes up.
    pub(crate) ring_entries: u16,
}

/// A chain that passed every check. Its buffers are in `Walker::segments`, readable ones first.
#[derive(Clone, Copy, Default)]
pub(crate) struct Walked {
    pub(crate) head: Head,
    pub(crate) start: u32,
    pub(crate) writable_start: u32,
    pub(crate) end: u32,
    pub(crate) readable_len: u32,
    pub(crate) writable_len: u32,
}

/// Serves one ring for life, so that its pointers all lead into that ring's memory.
pub(crate) struct Walker {
    pub(crate) memory: Arc<GuestMemory>,
    pub(crate) segments: Vec<iovec>,
    /// The region of the last buffer, which nearly always holds the next one too.
    recent: Span,
    features: RingFeatures,
}

impl Walker {
    pub(crate) fn new(memory: Arc<GuestMemory>, features: RingFeatures) -> Self {
        Self { memory, segments: Vec::new(), recent: Span::EMPTY, features }
    }

    /// Like `walk`, for a chain of one buffer in the same region as the last. `None` for any other.
    #[inline(always)]
    pub(crate) fn walk_plain(&mut self, id: u16, only: Descriptor) -> Option<Walked> {
        if only.has(VRING_DESC_F_NEXT | VRING_DESC_F_INDIRECT) {
            return None;
        }
        let host = self.recent.resolve(only.address, only.len.into())?;
        let start = self.segments.len() as u32;
        self.segments.push(iovec { iov_base: host.cast(), iov_len: only.len as usize });
        let is_readable = u32::from(!only.has(VRING_DESC_F_WRITE));
        let readable_len = is_readable * only.len;
        Some(Walked {
            head: Head { id, ring_entries: 1 },
            start,
            writable_start: start + is_readable,
            end: start + 1,
            readable_len,
            writable_len: only.len - readable_len,
        })
    }

    /// Appends a chain's buffers to `segments`, or nothing if it is malformed. The chain starts with
    /// `first`, goes on by `next`, and may take up `ring_entries` of the ring.
    #[inline(always)]
    pub(crate) fn walk(
        &mut self,
        first: Descriptor,
        ring_entries: u16,
        next: impl FnMut(Descriptor) -> Result<Descriptor, RingError>,
    ) -> Result<Walked, RingError> {
        let start = self.segments.len() as u32;
        let mut chain = Walked { start, writable_start: start, end: start, ..Walked::default() };
        self.follow_ring(first, u32::from(ring_entries).min(MAX_CHAIN_LEN), next, &mut chain)
            .inspect_err(|_| self.segments.truncate(start as usize))?;
        Ok(chain)
    }

    #[inline(always)]
    fn follow_ring(
        &mut self,
        mut descriptor: Descriptor,
        limit: u32,
        mut next: impl FnMut(Descriptor) -> Result<Descriptor, RingError>,
        chain: &mut Walked,
    ) -> Result<(), RingError> {
        for ring_entries in 1..limit + 1 {
            chain.head = Head { id: descriptor.link, ring_entries: ring_entries as u16 };
            if descriptor.has(VRING_DESC_F_INDIRECT) {
                *chain = self.follow_table(descriptor, *chain)?;
                return Ok(());
            }
            self.append(descriptor, chain)?;
            if !descriptor.has(VRING_DESC_F_NEXT) {
                return Ok(());
            }
            descriptor = next(descriptor)?;
        }
        Err(RingError::ChainTooLong(limit))
    }

    /// Takes the chain by value, so that the caller can keep it in registers.
    #[inline(never)]
    fn follow_table(&mut self, table: Descriptor, mut chain: Walked) -> Result<Walked, RingError> {
        if !self.features.indirect || table.has(VRING_DESC_F_NEXT) {
            return Err(RingError::MisplacedIndirect);
        }
        let table_len = table.len / DESCRIPTOR_LEN;
        if table_len == 0
            || table_len > u16::MAX.into()
            || !table.len.is_multiple_of(DESCRIPTOR_LEN)
        {
            return Err(RingError::BadIndirectLen(table.len));
        }
        let outside = RingError::BufferOutsideMemory { address: table.address, len: table.len };
        let limit = table_len.min(MAX_CHAIN_LEN + 1 - u32::from(chain.head.ring_entries));
        let mut index = 0;
        for _ in 0..limit {
            if u32::from(index) >= table_len {
                return Err(RingError::IndexOutOfRange { index, table_len });
            }
            // Entry by entry, since a table may run from one region into the next.
            let offset = u64::from(index) * u64::from(DESCRIPTOR_LEN);
            let address = table.address.checked_add(offset).ok_or(outside)?;
            let entry = self.resolve(address, DESCRIPTOR_LEN).ok_or(outside)?;
            // SAFETY: `resolve` found all 16 bytes in `memory`.
            let words = unsafe { read_words(entry) };
            // A packed ring's table is one chain from end to end, whatever its flags say.
            let (descriptor, next) = if self.features.packed {
                (Descriptor::packed(words), Some(index + 1).filter(|&next| table_len > next.into()))
            } else {
                let descriptor = Descriptor::split(words);
                if descriptor.has(VRING_DESC_F_INDIRECT) {
                    return Err(RingError::MisplacedIndirect);
                }
                (descriptor, descriptor.has(VRING_DESC_F_NEXT).then_some(descriptor.link))
            };
            self.append(descriptor, &mut chain)?;
            let Some(next) = next else { return Ok(chain) };
            index = next;
        }
        Err(RingError::ChainTooLong(limit))
    }

    #[inline(always)]
    fn append(&mut self, buffer: Descriptor, chain: &mut Walked) -> Result<(), RingError> {
        if buffer.len > u32::MAX - chain.readable_len - chain.writable_len {
            return Err(RingError::ChainTooLarge);
        }
        match self.resolve(buffer.address, buffer.len) {
            Some(host) => {
                self.segments.push(iovec { iov_base: host.cast(), iov_len: buffer.len as usize })
            }
            None => self.append_across_regions(buffer, chain.start)?,
        }
        let end = self.segments.len() as u32;
        if buffer.has(VRING_DESC_F_WRITE) {
            chain.writable_len += buffer.len;
        } else if chain.writable_start == chain.end {
            chain.readable_len += buffer.len;
            chain.writable_start = end;
        } else {
            return Err(RingError::ReadableAfterWritable);
        }
        chain.end = end;
        Ok(())
    }

    #[inline(always)]
    fn resolve(&mut self, address: u64, len: u32) -> Option<*mut u8> {
        self.recent.resolve(address, len.into()).or_else(|| {
            self.recent = self.memory.span_at(address)?;
            self.recent.resolve(address, len.into())
        })
    }

    /// Regions that are neighbours for the guest need not be neighbours here.
    #[cold]
    fn append_across_regions(
        &mut self,
        buffer: Descriptor,
        chain_start: u32,
    ) -> Result<(), RingError> {
        if buffer.len == 0 {
            self.segments.push(NO_BYTES);
        }
        let outside = RingError::BufferOutsideMemory { address: buffer.address, len: buffer.len };
        let (mut address, mut left) = (buffer.address, u64::from(buffer.len));
        while left > 0 {
            if self.segments.len() as u32 - chain_start >= 2 * MAX_CHAIN_LEN {
                return Err(RingError::ChainTooLong(MAX_CHAIN_LEN));
            }
            let span = self.memory.span_at(address).ok_or(outside)?;
            let len = left.min(span.end() - address);
            let host = span.resolve(address, len).ok_or(outside)?;
            self.segments.push(iovec { iov_base: host.cast(), iov_len: len as usize });
            address += len;
            left -= len;
        }
        Ok(())
    }
}
