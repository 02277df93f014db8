//! The driver's side of a ring: which chains the device has, and whether it returns them honestly.

mod packed;
mod parts;
mod split;

use std::sync::atomic::{Ordering, fence};

use packed::Packed;
use parts::{Areas, Descriptor};
use split::Split;
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};
use virtio_bindings::virtio_ring::{
    VIRTIO_RING_F_EVENT_IDX, VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE,
};

use crate::memory::{Buffer, RingParts, SharedMemory};
use crate::{Error, Result};

const DESCRIPTOR_LEN: usize = 16;
const MAX_SIZE: u16 = 32768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub head: u16,
    pub written: u32,
}

/// How chains and completions are laid out in shared memory. Both have the same methods.
enum Format {
    Split(Split),
    Packed(Packed),
}

macro_rules! either {
    ($format:expr, $($call:tt)*) => {
        match $format {
            Format::Split(ring) => ring.$($call)*,
            Format::Packed(ring) => ring.$($call)*,
        }
    };
}

/// The private record of an ID.
#[derive(Clone, Copy, Default)]
struct Record {
    /// In its chain, or among the free ones.
    next: u16,
    /// These three describe the chain that it heads. It has no descriptors unless the device has it.
    descriptors: u16,
    last: u16,
    writable_len: u32,
}

pub struct Ring {
    format: Format,
    memory: SharedMemory,
    parts: RingParts,
    records: Box<[Record]>,
    /// IDs are reused in the order of their return, as IN_ORDER demands.
    first_free: u16,
    last_free: u16,
    free: u16,
    /// Under IN_ORDER, the next head to come back.
    oldest: Option<u16>,
    /// The completion that we are working towards. Under IN_ORDER it covers all older chains too.
    claim: Option<Completion>,
}

impl Ring {
    /// Makes an empty ring for the negotiated `features`, as if `passed` entries had gone through.
    pub fn new(memory: &SharedMemory, size: u16, features: u64, passed: u16) -> Result<Self> {
        let [packed, in_order, event_index] =
            [VIRTIO_F_RING_PACKED, VIRTIO_F_IN_ORDER, VIRTIO_RING_F_EVENT_IDX]
                .map(|bit| features & 1 << bit != 0);
        if !(1..=MAX_SIZE).contains(&size) || !packed && !size.is_power_of_two() {
            return Err(Error::Invalid("a ring cannot have that size"));
        }
        let take = |fixed: usize, each: usize| memory.take(fixed + each * usize::from(size));
        let areas = Areas {
            descriptors: take(0, DESCRIPTOR_LEN)?,
            available: if packed { take(4, 0)? } else { take(6, 2)? },
            used: if packed { take(4, 0)? } else { take(8, 8)? },
        };
        let [descriptors, available, used] =
            [&areas.descriptors, &areas.available, &areas.used].map(|area| area.buffer().address);
        Ok(Self {
            format: match packed {
                true => Format::Packed(Packed::new(areas, size, event_index, passed)),
                false => Format::Split(Split::new(areas, size, event_index, passed)),
            },
            memory: memory.clone(),
            parts: RingParts { size, descriptors, available, used },
            records: (1..=size).map(|id| Record { next: id % size, ..Record::default() }).collect(),
            first_free: 0,
            last_free: size - 1,
            free: size,
            oldest: in_order.then_some(0),
            claim: None,
        })
    }

    pub fn parts(&self) -> RingParts {
        self.parts
    }

    /// Where a device that has completed what we have popped, and no more, would start.
    pub fn base(&self) -> u16 {
        either!(&self.format, base())
    }

    #[inline]
    pub fn free_descriptors(&self) -> u16 {
        self.free
    }

    /// The head that the next chain will have, if there is room for one.
    #[inline]
    pub(crate) fn next_head(&self) -> Option<u16> {
        (self.free > 0).then_some(self.first_free)
    }

    /// Queues a chain for the next [`publish`](Self::publish), and returns its head.
    #[inline(always)]
    pub fn add(&mut self, readable: &[Buffer], writable: &[Buffer]) -> Result<u16> {
        self.lend(chain(readable, writable), writable)
    }

    /// Like [`add`](Self::add), but takes one descriptor of the ring and puts the chain in `table`.
    pub fn add_indirect(
        &mut self,
        table: Buffer,
        readable: &[Buffer],
        writable: &[Buffer],
    ) -> Result<u16> {
        let len = (readable.len() + writable.len()) * DESCRIPTOR_LEN;
        if len == 0 || len > table.len as usize {
            return Err(Error::Invalid("a chain is empty, or does not fit its table"));
        }
        let area = self.memory.find(table.address, len)?;
        for (id, (buffer, flags)) in (0..).zip(chain(readable, writable)) {
            let descriptor = Descriptor { buffer, flags, id, next: id.wrapping_add(1) };
            let words = [buffer.address, either!(&self.format, table_word(descriptor))];
            area.write(
                usize::from(id) * DESCRIPTOR_LEN,
                words.map(u64::to_le_bytes).as_flattened(),
            );
        }
        self.lend([(area.buffer(), VRING_DESC_F_INDIRECT)].into_iter(), writable)
    }

    #[inline(always)]
    fn lend(
        &mut self,
        chain: impl ExactSizeIterator<Item = (Buffer, u32)>,
        writable: &[Buffer],
    ) -> Result<u16> {
        if !(1..=self.free.into()).contains(&chain.len()) {
            return Err(Error::Invalid("a chain is empty, or the ring has no room for it"));
        }
        let (head, descriptors) = (self.first_free, chain.len() as u16);
        let mut last = head;
        for (buffer, flags) in chain {
            last = self.first_free;
            self.first_free = self.records[usize::from(last)].next;
            let descriptor = Descriptor { buffer, flags, id: last, next: self.first_free };
            either!(&mut self.format, offer(head, descriptor));
        }
        let writable_len = writable.iter().fold(0u32, |sum, buffer| sum.saturating_add(buffer.len));
        let record = &mut self.records[usize::from(head)];
        *record = Record { descriptors, last, writable_len, ..*record };
        self.free -= descriptors;
        Ok(head)
    }

    /// Shows the device the new chains, and returns whether it wants a kick for them.
    #[inline]
    pub fn publish(&mut self) -> bool {
        either!(&mut self.format, publish())
    }

    /// Takes back the next chain that the device is done with.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<Completion>> {
        let claim = match self.claim.take() {
            Some(claim) => claim,
            None => match either!(&mut self.format, peek_used()) {
                Some(claimed) => self.check(claimed)?,
                None => return Ok(None),
            },
        };
        let head = self.oldest.unwrap_or(claim.head);
        let record = self.records[usize::from(head)];
        self.records[usize::from(head)].descriptors = 0;
        either!(&mut self.format, skip_used(record.descriptors));
        if let Some(oldest) = &mut self.oldest {
            *oldest = if record.last + 1 == self.parts.size { 0 } else { record.last + 1 };
        }
        match self.free {
            0 => self.first_free = head,
            _ => self.records[usize::from(self.last_free)].next = head,
        }
        (self.last_free, self.free) = (record.last, self.free + record.descriptors);
        if head == claim.head {
            return Ok(Some(claim));
        }
        self.claim = Some(claim);
        // A chain that the device skipped is used whole.
        Ok(Some(Completion { head, written: record.writable_len }))
    }

    #[inline(always)]
    fn check(&self, [id, written]: [u32; 2]) -> Result<Completion> {
        match self.records.get(id as usize).filter(|record| record.descriptors > 0) {
            Some(record) if written <= record.writable_len => {
                Ok(Completion { head: id as u16, written })
            }
            record => Err(lie(id, written, record)),
        }
    }

    /// Asks for an interrupt at the next completion. Returns false if that has already come.
    pub fn request_interrupt(&mut self) -> bool {
        either!(&self.format, request_interrupt());
        // Either the device sees the request, or we see its completion.
        fence(Ordering::SeqCst);
        self.claim.is_none() && either!(&mut self.format, peek_used()).is_none()
    }

    /// Tells the device that we poll. In a split ring with EVENT_IDX, that lasts for 65,535
    /// completions.
    pub fn suppress_interrupts(&mut self) {
        either!(&self.format, suppress_interrupts());
    }
}

/// Each buffer with its flags.
#[inline(always)]
fn chain(readable: &[Buffer], writable: &[Buffer]) -> impl ExactSizeIterator<Item = (Buffer, u32)> {
    let len = readable.len() + writable.len();
    (0..len).map(move |at| {
        let next = if at + 1 < len { VRING_DESC_F_NEXT } else { 0 };
        match at.checked_sub(readable.len()) {
            None => (readable[at], next),
            Some(at) => (writable[at], next | VRING_DESC_F_WRITE),
        }
    })
}

#[cold]
fn lie(id: u32, written: u32, record: Option<&Record>) -> Error {
    Error::Lie(match record {
        Some(record) => {
            format!("claims to have written {written} bytes into {}", record.writable_len)
        }
        None => format!("completed chain {id}, which it did not have"),
    })
}
