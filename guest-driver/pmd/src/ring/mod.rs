//! The driver's side of a ring: which chains the device has, and whether it returns them honestly.

mod packed;
mod split;

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use packed::Packed;
use split::Split;
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};
use virtio_bindings::virtio_ring::{
    VIRTIO_RING_F_EVENT_IDX, VRING_DESC_F_INDIRECT, VRING_DESC_F_WRITE,
};

use crate::{Buffer, Error, Result, SharedMemory};

const DESCRIPTOR_LEN: u32 = 16;
const MAX_SIZE: u16 = 32768;

/// A ring's size, and the device addresses of its three parts.
#[derive(Clone, Copy, Debug)]
pub struct RingParts {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub head: u16,
    pub written: u32,
}

struct Descriptor {
    buffer: Buffer,
    flags: u32,
}

/// How chains and completions are laid out in shared memory.
trait Format: Send {
    /// The position of the next completion, as vhost-user spells it.
    fn base(&self) -> u16;

    fn write_table(&self, table: u64, chain: &[Descriptor]) -> Result<()>;

    /// `ids` has a free number for each descriptor. The first names the chain.
    fn offer(&mut self, ids: &[u16], chain: &[Descriptor]) -> Result<()>;

    fn publish(&mut self) -> Result<bool>;

    /// The ID and the length of the next completion, as the device claims them.
    fn peek_used(&self) -> Result<Option<[u32; 2]>>;

    /// Moves past the completion of a chain.
    fn skip_used(&mut self, descriptors: u16);

    fn request_interrupt(&self) -> Result<()>;

    fn suppress_interrupts(&self) -> Result<()>;
}

/// The private record of a chain. Its `ids` are empty unless the device has it.
#[derive(Clone, Default)]
struct Loan {
    ids: Vec<u16>,
    writable_len: u64,
}

pub struct Ring {
    format: Box<dyn Format>,
    parts: RingParts,
    /// By head.
    loans: Vec<Loan>,
    /// Reused in the order of their return, as IN_ORDER demands.
    free_ids: VecDeque<u16>,
    /// Under IN_ORDER, the heads that the device has, oldest first.
    order: Option<VecDeque<u16>>,
    /// The completion that we are working towards. Under IN_ORDER it covers all older chains too.
    claim: Option<Completion>,
    chain: Vec<Descriptor>,
}

impl Ring {
    /// Makes an empty ring for the negotiated `features`, as if `passed` entries had gone through.
    pub fn new(memory: &SharedMemory, size: u16, features: u64, passed: u16) -> Result<Self> {
        let [packed, in_order, event_index] =
            [VIRTIO_F_RING_PACKED, VIRTIO_F_IN_ORDER, VIRTIO_RING_F_EVENT_IDX]
                .map(|bit| features & 1 << bit != 0);
        if !(1..=MAX_SIZE).contains(&size) || !packed && !size.is_power_of_two() {
            return Err(Error::BadRingSize(size));
        }
        let allocate = |fixed: u32, each: u32| {
            memory.allocate(fixed + each * u32::from(size)).map(|part| part.address)
        };
        let parts = RingParts {
            size,
            descriptors: allocate(0, DESCRIPTOR_LEN)?,
            available: if packed { allocate(4, 0)? } else { allocate(6, 2)? },
            used: if packed { allocate(4, 0)? } else { allocate(6, 8)? },
        };
        Ok(Self {
            format: if packed {
                Box::new(Packed::new(memory.clone(), parts, event_index, passed)?)
            } else {
                Box::new(Split::new(memory.clone(), parts, event_index, passed)?)
            },
            parts,
            loans: vec![Loan::default(); size.into()],
            free_ids: (0..size).collect(),
            order: in_order.then(VecDeque::new),
            claim: None,
            chain: Vec::new(),
        })
    }

    pub fn parts(&self) -> RingParts {
        self.parts
    }

    /// Where a device that has completed what we have popped, and no more, would start.
    pub fn base(&self) -> u16 {
        self.format.base()
    }

    pub fn free_descriptors(&self) -> u16 {
        self.free_ids.len() as u16
    }

    /// Queues a chain for the next [`publish`](Self::publish), and returns its head.
    pub fn add(&mut self, readable: &[Buffer], writable: &[Buffer]) -> Result<u16> {
        self.compose(readable, writable)?;
        self.lend(writable)
    }

    /// Like [`add`](Self::add), but takes one descriptor of the ring and puts the chain in `table`.
    pub fn add_indirect(
        &mut self,
        table: Buffer,
        readable: &[Buffer],
        writable: &[Buffer],
    ) -> Result<u16> {
        let len = u32::from(self.compose(readable, writable)?) * DESCRIPTOR_LEN;
        if len > table.len {
            return Err(Error::BadChain);
        }
        self.format.write_table(table.address, &self.chain)?;
        self.chain.clear();
        self.chain
            .push(Descriptor { buffer: Buffer { len, ..table }, flags: VRING_DESC_F_INDIRECT });
        self.lend(writable)
    }

    /// Fills `chain`, and returns its length.
    fn compose(&mut self, readable: &[Buffer], writable: &[Buffer]) -> Result<u16> {
        self.chain.clear();
        for (buffers, flags) in [(readable, 0), (writable, VRING_DESC_F_WRITE)] {
            self.chain.extend(buffers.iter().map(|&buffer| Descriptor { buffer, flags }));
        }
        u16::try_from(self.chain.len()).ok().filter(|&len| len > 0).ok_or(Error::BadChain)
    }

    fn lend(&mut self, writable: &[Buffer]) -> Result<u16> {
        if self.chain.len() > self.free_ids.len() {
            return Err(Error::RingFull);
        }
        let head = self.free_ids[0];
        let loan = &mut self.loans[usize::from(head)];
        loan.ids.extend(self.free_ids.drain(..self.chain.len()));
        loan.writable_len = writable.iter().map(|buffer| u64::from(buffer.len)).sum();
        self.format.offer(&loan.ids, &self.chain)?;
        self.order.iter_mut().for_each(|order| order.push_back(head));
        Ok(head)
    }

    /// Shows the device the new chains, and returns whether it wants a kick for them.
    pub fn publish(&mut self) -> Result<bool> {
        self.format.publish()
    }

    /// Takes back the next chain that the device is done with.
    pub fn pop(&mut self) -> Result<Option<Completion>> {
        if self.claim.is_none() {
            self.claim = self.format.peek_used()?.map(|claim| self.check(claim)).transpose()?;
        }
        let Some(claim) = self.claim else { return Ok(None) };
        let head = self.order.as_mut().and_then(VecDeque::pop_front).unwrap_or(claim.head);
        let loan = &mut self.loans[usize::from(head)];
        self.format.skip_used(loan.ids.len() as u16);
        self.free_ids.extend(loan.ids.drain(..));
        // A chain that the device skipped is used whole.
        let skipped = Completion { head, written: loan.writable_len as u32 };
        Ok(self.claim.take_if(|claim| claim.head == head).or(Some(skipped)))
    }

    fn check(&self, [id, written]: [u32; 2]) -> Result<Completion> {
        let loan = self.loans.get(id as usize).filter(|loan| !loan.ids.is_empty());
        let capacity = loan.ok_or(Error::UnknownChain(id))?.writable_len;
        if u64::from(written) > capacity {
            return Err(Error::Overrun { written, capacity });
        }
        Ok(Completion { head: id as u16, written })
    }

    /// Asks for an interrupt at the next completion. Returns false if that has already come.
    pub fn request_interrupt(&mut self) -> Result<bool> {
        self.format.request_interrupt()?;
        // Either the device sees the request, or we see its completion.
        fence(Ordering::SeqCst);
        Ok(self.claim.is_none() && self.format.peek_used()?.is_none())
    }

    /// Tells the device that we poll. In a split ring with EVENT_IDX, that lasts for 65,535
    /// completions.
    pub fn suppress_interrupts(&mut self) -> Result<()> {
        self.format.suppress_interrupts()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `pop` makes of a device that claims `written` bytes in chain `id`.
    fn claim(packed: bool, id: u32, written: u32) -> Result<Option<Completion>> {
        let memory = SharedMemory::new(0, 4096).unwrap();
        let mut ring = Ring::new(&memory, 4, u64::from(packed) << VIRTIO_F_RING_PACKED, 0).unwrap();
        let buffer = memory.allocate(10).unwrap();
        assert_eq!(ring.add(&[buffer], &[buffer]).unwrap(), 0);
        let (address, words) = if packed {
            (ring.parts.descriptors + 4, [0, written, 0x8082 << 16 | id])
        } else {
            (ring.parts.used, [1 << 16, id, written])
        };
        memory.write(address, words.map(u32::to_le_bytes).as_flattened()).unwrap();
        ring.pop()
    }

    #[test]
    fn a_device_that_lies_gets_an_error() {
        for packed in [false, true] {
            assert_eq!(claim(packed, 0, 10).unwrap(), Some(Completion { head: 0, written: 10 }));
            assert!(matches!(claim(packed, 0, 11), Err(Error::Overrun { .. })));
            for id in [1, 4, if packed { 0xffff } else { 1 << 16 }] {
                assert!(matches!(claim(packed, id, 0), Err(Error::UnknownChain(_))));
            }
        }
    }
}
