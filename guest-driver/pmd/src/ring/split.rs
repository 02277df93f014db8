//! The driver's side of a split ring (virtio 1.2, section 2.7).

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_NEXT, VRING_USED_F_NO_NOTIFY,
};

use super::{DESCRIPTOR_LEN, Descriptor, Format, RingParts};
use crate::{Result, SharedMemory};

/// Offsets in the available and the used ring.
const FLAGS: u64 = 0;
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

pub(super) struct Split {
    memory: SharedMemory,
    parts: RingParts,
    event_index: bool,
    next_available: u16,
    published: u16,
    next_used: u16,
}

impl Split {
    pub(super) fn new(
        memory: SharedMemory,
        parts: RingParts,
        event_index: bool,
        base: u16,
    ) -> Result<Self> {
        let ring = Self {
            memory,
            parts,
            event_index,
            next_available: base,
            published: base,
            next_used: base,
        };
        for word in
            [parts.available + INDEX, parts.used + INDEX, ring.used_event(), ring.available_event()]
        {
            ring.memory.store(word, base)?;
        }
        Ok(ring)
    }

    /// Writes a chain to the entries of `table` that `indices` names.
    fn write_chain(
        &self,
        table: u64,
        indices: impl Iterator<Item = u16>,
        chain: &[Descriptor],
    ) -> Result<()> {
        let mut indices = indices.peekable();
        for Descriptor { buffer, flags } in chain {
            let (index, next) = (indices.next().unwrap_or(0), indices.peek().copied());
            let flags = flags | next.map_or(0, |_| VRING_DESC_F_NEXT);
            let rest =
                u64::from(buffer.len) | u64::from(flags) << 32 | u64::from(next.unwrap_or(0)) << 48;
            let entry = [buffer.address, rest].map(u64::to_le_bytes);
            self.memory.write(
                table + u64::from(index) * u64::from(DESCRIPTOR_LEN),
                entry.as_flattened(),
            )?;
        }
        Ok(())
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

impl Format for Split {
    fn base(&self) -> u16 {
        self.next_used
    }

    fn write_table(&self, table: u64, chain: &[Descriptor]) -> Result<()> {
        self.write_chain(table, 0..chain.len() as u16, chain)
    }

    fn offer(&mut self, ids: &[u16], chain: &[Descriptor]) -> Result<()> {
        self.write_chain(self.parts.descriptors, ids.iter().copied(), chain)?;
        self.memory
            .store(self.parts.available + ENTRIES + 2 * self.slot(self.next_available), ids[0])?;
        self.next_available = self.next_available.wrapping_add(1);
        Ok(())
    }

    fn publish(&mut self) -> Result<bool> {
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

    fn peek_used(&self) -> Result<Option<[u32; 2]>> {
        if self.memory.load(self.parts.used + INDEX)? == self.next_used {
            return Ok(None);
        }
        let mut element = [[0; 4]; 2];
        self.memory.read(
            self.parts.used + ENTRIES + 8 * self.slot(self.next_used),
            element.as_flattened_mut(),
        )?;
        Ok(Some(element.map(u32::from_le_bytes)))
    }

    fn skip_used(&mut self, _descriptors: u16) {
        self.next_used = self.next_used.wrapping_add(1);
    }

    fn request_interrupt(&self) -> Result<()> {
        self.memory.store(self.parts.available + FLAGS, 0)?;
        self.memory.store(self.used_event(), self.next_used)
    }

    fn suppress_interrupts(&self) -> Result<()> {
        if self.event_index {
            self.memory.store(self.used_event(), self.next_used.wrapping_sub(1))
        } else {
            self.memory.store(self.parts.available + FLAGS, VRING_AVAIL_F_NO_INTERRUPT as u16)
        }
    }
}
