//! The driver's side of a packed ring (virtio 1.2, section 2.8).

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::{
    VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_PACKED_DESC_F_AVAIL, VRING_PACKED_DESC_F_USED,
    VRING_PACKED_EVENT_FLAG_DESC, VRING_PACKED_EVENT_FLAG_DISABLE, VRING_PACKED_EVENT_FLAG_ENABLE,
};

use super::{DESCRIPTOR_LEN, Descriptor, Format, RingParts};
use crate::{Buffer, Result, SharedMemory};

const AVAILABLE: u16 = 1 << VRING_PACKED_DESC_F_AVAIL;
const USED: u16 = 1 << VRING_PACKED_DESC_F_USED;
/// Offsets in a descriptor.
const LEN: u64 = 8;
const FLAGS: u64 = 14;
/// The offset of the flags in an event suppression area. The position comes before them.
const EVENT_FLAGS: u64 = 2;

/// Positions count descriptors from the ring's birth, and never wrap.
pub(super) struct Packed {
    memory: SharedMemory,
    parts: RingParts,
    event_index: bool,
    next_available: u64,
    next_used: u64,
    /// The position and flags of the first new descriptor, which hides the others from the device.
    unpublished: Option<(u64, u16)>,
}

impl Packed {
    pub(super) fn new(
        memory: SharedMemory,
        parts: RingParts,
        event_index: bool,
        base: u16,
    ) -> Result<Self> {
        let (size, base) = (u64::from(parts.size), u64::from(base));
        let ring = Self {
            memory,
            parts,
            event_index,
            next_available: base,
            next_used: base,
            unpublished: None,
        };
        for past in base.saturating_sub(size)..base {
            ring.memory.store(ring.entry(past) + FLAGS, ring.used_flags(past))?;
        }
        Ok(ring)
    }

    fn slot(&self, position: u64) -> u16 {
        (position % u64::from(self.parts.size)) as u16
    }

    fn wrap_counter(&self, position: u64) -> bool {
        (position / u64::from(self.parts.size)).is_multiple_of(2)
    }

    fn entry(&self, position: u64) -> u64 {
        self.parts.descriptors + u64::from(self.slot(position)) * u64::from(DESCRIPTOR_LEN)
    }

    fn used_flags(&self, position: u64) -> u16 {
        if self.wrap_counter(position) { AVAILABLE | USED } else { 0 }
    }

    fn write_all_but_flags(&self, entry: u64, buffer: Buffer, id: u16) -> Result<()> {
        let words = [buffer.address, u64::from(buffer.len) | u64::from(id) << 32];
        self.memory.write(entry, &words.map(u64::to_le_bytes).as_flattened()[..FLAGS as usize])
    }

    fn set_event_flags(&self, flags: u32) -> Result<()> {
        self.memory.store(self.parts.available + EVENT_FLAGS, flags as u16)
    }
}

impl Format for Packed {
    fn base(&self) -> u16 {
        self.slot(self.next_used) | u16::from(self.wrap_counter(self.next_used)) << 15
    }

    fn write_table(&self, table: u64, chain: &[Descriptor]) -> Result<()> {
        for (entry, descriptor) in (table..).step_by(DESCRIPTOR_LEN as usize).zip(chain) {
            self.write_all_but_flags(entry, descriptor.buffer, 0)?;
            self.memory.write(entry + FLAGS, &(descriptor.flags as u16).to_le_bytes())?;
        }
        Ok(())
    }

    fn offer(&mut self, ids: &[u16], chain: &[Descriptor]) -> Result<()> {
        for (left, descriptor) in (0..chain.len()).rev().zip(chain) {
            let position = self.next_available;
            // Only the last descriptor's ID counts.
            let (id, next) = if left == 0 { (ids[0], 0) } else { (u16::MAX, VRING_DESC_F_NEXT) };
            let flags = (descriptor.flags | next) as u16 | self.used_flags(position) ^ USED;
            self.write_all_but_flags(self.entry(position), descriptor.buffer, id)?;
            match self.unpublished {
                Some(_) => self.memory.store(self.entry(position) + FLAGS, flags)?,
                None => self.unpublished = Some((position, flags)),
            }
            self.next_available += 1;
        }
        Ok(())
    }

    fn publish(&mut self) -> Result<bool> {
        let Some((position, flags)) = self.unpublished.take() else { return Ok(false) };
        self.memory.store(self.entry(position) + FLAGS, flags)?;
        // Either the device sees the chains, or we see that it went to sleep.
        fence(Ordering::SeqCst);
        let wish = self.memory.load(self.parts.used + EVENT_FLAGS)?;
        Ok(u32::from(wish) != VRING_PACKED_EVENT_FLAG_DISABLE)
    }

    fn peek_used(&self) -> Result<Option<[u32; 2]>> {
        let entry = self.entry(self.next_used);
        let flags = self.memory.load(entry + FLAGS)?;
        if flags & (AVAILABLE | USED) != self.used_flags(self.next_used) {
            return Ok(None);
        }
        let mut word = [0; 8];
        self.memory.read(entry + LEN, &mut word)?;
        let word = u64::from_le_bytes(word);
        let written = if u32::from(flags) & VRING_DESC_F_WRITE != 0 { word as u32 } else { 0 };
        Ok(Some([((word >> 32) as u16).into(), written]))
    }

    fn skip_used(&mut self, descriptors: u16) {
        self.next_used += u64::from(descriptors);
    }

    fn request_interrupt(&self) -> Result<()> {
        if !self.event_index {
            return self.set_event_flags(VRING_PACKED_EVENT_FLAG_ENABLE);
        }
        self.memory.store(self.parts.available, self.base())?;
        self.set_event_flags(VRING_PACKED_EVENT_FLAG_DESC)
    }

    fn suppress_interrupts(&self) -> Result<()> {
        self.set_event_flags(VRING_PACKED_EVENT_FLAG_DISABLE)
    }
}
