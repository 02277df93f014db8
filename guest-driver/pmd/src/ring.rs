//! The driver's side of a split ring (virtio 1.2, section 2.7).

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE,
    VRING_USED_F_NO_NOTIFY,
};

use crate::{Buffer, Error, Result, SharedMemory};

const DESCRIPTOR_LEN: u32 = 16;
/// Offsets in the available and the used ring.
const FLAGS: u64 = 0;
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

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

/// The private record of one descriptor.
#[derive(Clone, Copy)]
struct Shadow {
    /// The next descriptor of its chain, or of the free list.
    next: u16,
    /// For the head of a chain that the device has: its descriptors, and its writable bytes.
    lent: Option<(u16, u64)>,
}

pub struct Ring {
    memory: SharedMemory,
    parts: RingParts,
    event_index: bool,
    shadows: Vec<Shadow>,
    first_free: u16,
    free: u16,
    next_available: u16,
    published: u16,
    next_used: u16,
}

impl Ring {
    /// Makes an empty ring whose indices stand at `base`.
    pub fn new(memory: &SharedMemory, size: u16, event_index: bool, base: u16) -> Result<Self> {
        if !size.is_power_of_two() {
            return Err(Error::BadRingSize(size));
        }
        let allocate = |fixed: u32, each: u32| {
            memory.allocate(fixed + each * u32::from(size)).map(|part| part.address)
        };
        let parts = RingParts {
            size,
            descriptors: allocate(0, DESCRIPTOR_LEN)?,
            available: allocate(6, 2)?,
            used: allocate(6, 8)?,
        };
        let ring = Self {
            memory: memory.clone(),
            parts,
            event_index,
            shadows: (0..size).map(|index| Shadow { next: index + 1, lent: None }).collect(),
            first_free: 0,
            free: size,
            next_available: base,
            published: base,
            next_used: base,
        };
        for word in
            [parts.available + INDEX, parts.used + INDEX, ring.used_event(), ring.available_event()]
        {
            memory.store(word, base)?;
        }
        Ok(ring)
    }

    pub fn parts(&self) -> RingParts {
        self.parts
    }

    pub fn free_descriptors(&self) -> u16 {
        self.free
    }

    /// Queues a chain for the next [`publish`](Self::publish), and returns its head.
    pub fn add(&mut self, readable: &[Buffer], writable: &[Buffer]) -> Result<u16> {
        self.lend(readable.len() + writable.len(), flagged(readable, writable), total_len(writable))
    }

    /// Like [`add`](Self::add), but takes one descriptor of the ring and puts the chain in `table`.
    pub fn add_indirect(
        &mut self,
        table: Buffer,
        readable: &[Buffer],
        writable: &[Buffer],
    ) -> Result<u16> {
        let count = u16::try_from(readable.len() + writable.len()).map_err(|_| Error::BadChain)?;
        let len = u32::from(count) * DESCRIPTOR_LEN;
        if count == 0 || len > table.len {
            return Err(Error::BadChain);
        }
        for (index, (buffer, flags)) in (0..count).zip(flagged(readable, writable)) {
            self.write_descriptor(
                table.address,
                index,
                buffer,
                flags,
                Some(index + 1).filter(|&next| next < count),
            )?;
        }
        self.lend(
            1,
            [(Buffer { len, ..table }, VRING_DESC_F_INDIRECT)].into_iter(),
            total_len(writable),
        )
    }

    fn lend(
        &mut self,
        count: usize,
        buffers: impl Iterator<Item = (Buffer, u32)>,
        capacity: u64,
    ) -> Result<u16> {
        let count = match u16::try_from(count) {
            Ok(0) => return Err(Error::BadChain),
            Ok(count) if count <= self.free => count,
            _ => return Err(Error::RingFull),
        };
        let head = self.first_free;
        for (left, (buffer, flags)) in (0..count).rev().zip(buffers) {
            let (index, next) = (self.first_free, self.shadows[usize::from(self.first_free)].next);
            self.write_descriptor(
                self.parts.descriptors,
                index,
                buffer,
                flags,
                (left > 0).then_some(next),
            )?;
            self.first_free = next;
        }
        self.free -= count;
        self.shadows[usize::from(head)].lent = Some((count, capacity));
        self.memory
            .store(self.parts.available + ENTRIES + 2 * self.slot(self.next_available), head)?;
        self.next_available = self.next_available.wrapping_add(1);
        Ok(head)
    }

    fn write_descriptor(
        &self,
        table: u64,
        index: u16,
        buffer: Buffer,
        flags: u32,
        next: Option<u16>,
    ) -> Result<()> {
        let flags = flags | next.map_or(0, |_| VRING_DESC_F_NEXT);
        let rest =
            u64::from(buffer.len) | u64::from(flags) << 32 | u64::from(next.unwrap_or(0)) << 48;
        let entry = [buffer.address, rest].map(u64::to_le_bytes);
        self.memory
            .write(table + u64::from(index) * u64::from(DESCRIPTOR_LEN), entry.as_flattened())
    }

    /// Shows the device the new chains, and returns whether it wants a kick for them.
    pub fn publish(&mut self) -> Result<bool> {
        let (old, new) = (self.published, self.next_available);
        self.memory.store(self.parts.available + INDEX, new)?;
        self.published = new;
        // Either the device sees the index, or we see that it went to sleep.
        fence(Ordering::SeqCst);
        Ok(if self.event_index {
            self.memory.load(self.available_event())?.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            old != new
                && u32::from(self.memory.load(self.parts.used + FLAGS)?) & VRING_USED_F_NO_NOTIFY
                    == 0
        })
    }

    /// Takes back the next chain that the device is done with.
    pub fn pop(&mut self) -> Result<Option<Completion>> {
        if self.memory.load(self.parts.used + INDEX)? == self.next_used {
            return Ok(None);
        }
        let mut element = [[0; 4]; 2];
        self.memory.read(
            self.parts.used + ENTRIES + 8 * self.slot(self.next_used),
            element.as_flattened_mut(),
        )?;
        let [id, written] = element.map(u32::from_le_bytes);
        let (count, capacity) = self
            .shadows
            .get(id as usize)
            .and_then(|shadow| shadow.lent)
            .ok_or(Error::UnknownChain(id))?;
        if u64::from(written) > capacity {
            return Err(Error::Overrun { written, capacity });
        }

        let head = id as u16;
        let last = (1..count).fold(head, |index, _| self.shadows[usize::from(index)].next);
        self.shadows[usize::from(head)].lent = None;
        self.shadows[usize::from(last)].next = self.first_free;
        self.first_free = head;
        self.free += count;
        self.next_used = self.next_used.wrapping_add(1);
        Ok(Some(Completion { head, written }))
    }

    /// Asks for an interrupt at the next completion. Returns false if that has already come.
    pub fn request_interrupt(&mut self) -> Result<bool> {
        self.memory.store(self.parts.available + FLAGS, 0)?;
        self.memory.store(self.used_event(), self.next_used)?;
        // Either the device sees the request, or we see its completion.
        fence(Ordering::SeqCst);
        Ok(self.memory.load(self.parts.used + INDEX)? == self.next_used)
    }

    /// Tells the device that we poll. With EVENT_IDX, that lasts for 65,535 completions.
    pub fn suppress_interrupts(&mut self) -> Result<()> {
        if self.event_index {
            self.memory.store(self.used_event(), self.next_used.wrapping_sub(1))
        } else {
            self.memory.store(self.parts.available + FLAGS, VRING_AVAIL_F_NO_INTERRUPT as u16)
        }
    }

    fn slot(&self, position: u16) -> u64 {
        (position % self.parts.size).into()
    }

    fn used_event(&self) -> u64 {
        self.parts.available + ENTRIES + 2 * u64::from(self.parts.size)
    }

    fn available_event(&self) -> u64 {
        self.parts.used + ENTRIES + 8 * u64::from(self.parts.size)
    }
}

fn flagged(readable: &[Buffer], writable: &[Buffer]) -> impl Iterator<Item = (Buffer, u32)> {
    let readable = readable.iter().map(|&buffer| (buffer, 0));
    readable.chain(writable.iter().map(|&buffer| (buffer, VRING_DESC_F_WRITE)))
}

fn total_len(buffers: &[Buffer]) -> u64 {
    buffers.iter().map(|buffer| u64::from(buffer.len)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `pop` makes of a device that claims `written` bytes in chain `id`.
    fn claim(id: u32, written: u32) -> Result<Option<Completion>> {
        let memory = SharedMemory::new(0, 4096).unwrap();
        let mut ring = Ring::new(&memory, 4, false, 0).unwrap();
        let buffer = memory.allocate(10).unwrap();
        assert_eq!(ring.add(&[buffer], &[buffer]).unwrap(), 0);
        memory
            .write(ring.parts.used + ENTRIES, [id, written].map(u32::to_le_bytes).as_flattened())
            .unwrap();
        memory.store(ring.parts.used + INDEX, 1).unwrap();
        ring.pop()
    }

    #[test]
    fn a_device_that_lies_gets_an_error() {
        assert_eq!(claim(0, 10).unwrap(), Some(Completion { head: 0, written: 10 }));
        assert!(matches!(claim(0, 11), Err(Error::Overrun { .. })));
        for id in [1, 4, 1 << 16] {
            assert!(matches!(claim(id, 0), Err(Error::UnknownChain(_))));
        }
    }
}
