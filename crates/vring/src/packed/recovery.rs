//! Carries on in a packed ring after a crash.
//!
//! A packed ring has no used index, and a VMM that loses its back end has only an old base to give.
//! So each batch of completions leaves two marks in flags that the driver ignores: its last slot
//! says that a batch ends there, and while it is being stored, its first says how long it is.

use std::sync::atomic::Ordering::{Relaxed, Release};

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT};

use super::position::{LAP_FLAGS, Position};
use super::{PackedRing, upper_word};
use crate::descriptor::Descriptor;

/// NEXT has no meaning in a used descriptor.
pub(super) const END_OF_BATCH: u32 = VRING_DESC_F_NEXT;
/// No valid descriptor has these together. The last is reserved.
pub(super) const BATCH_UNDER_WAY: u32 = VRING_DESC_F_NEXT | VRING_DESC_F_INDIRECT | 1 << 14;

#[derive(Clone, Copy)]
struct Slot {
    position: Position,
    descriptor: Descriptor,
}

impl Slot {
    fn is_used(&self) -> bool {
        u32::from(self.descriptor.flags) & LAP_FLAGS == self.position.used_flags()
    }
}

impl PackedRing {
    /// Moves to where the last back end's completions end, if the ring shows that.
    pub(crate) fn find_position(&mut self, completes_in_order: bool) {
        let slots: Vec<Slot> = (0..self.size).map(|slot| self.slot(slot)).collect();
        let is_torn = |slot: &&Slot| {
            u32::from(slot.descriptor.flags) == slot.position.lap | BATCH_UNDER_WAY
                && (2..=self.size).contains(&slot.descriptor.len)
        };
        let found = match slots.iter().find(is_torn) {
            Some(first) if completes_in_order => Some(self.finish_batch(first)),
            // Its chains are in the inflight log.
            Some(first) => Some(first.position),
            None => self.end_of_last_batch(&slots).or_else(|| start_of_full_ring(&slots)),
        };
        if let Some(found) = found {
            (self.next_walk, self.next_accept) = (found, found);
            (self.next_used, self.published_used) = (found, found);
        }
    }

    fn slot(&self, slot: u32) -> Slot {
        let descriptor = self.descriptor(Position { slot, ..Position::START });
        Slot { position: Position::of_flags(slot, descriptor.flags), descriptor }
    }

    fn end_of_last_batch(&self, slots: &[Slot]) -> Option<Position> {
        let mut ends =
            slots.iter().filter(|slot| slot.is_used() && slot.descriptor.has(END_OF_BATCH));
        // All lie within one lap, so any that differ from the first are older.
        let first = ends.next()?.position;
        let last = ends.map(|end| end.position).rfind(|end| end.lap == first.lap).unwrap_or(first);
        if self.slot(last.slot).is_used() {
            return Some(last.plus(1, self.size));
        }
        // The driver has been filling the ring as we looked, and has passed the last mark.
        start_of_full_ring(&(0..self.size).map(|slot| self.slot(slot)).collect::<Vec<_>>())
    }

    /// Completes every chain of a torn batch as empty, because some of their lengths are lost.
    /// Returns the position behind it.
    fn finish_batch(&self, first: &Slot) -> Position {
        let (len, mut id) = (first.descriptor.len, 0);
        for offset in (0..len).rev() {
            let position = first.position.plus(offset, self.size);
            let slot = self.slot(position.slot);
            // Only the last descriptor of a chain has its ID.
            if offset == 0 || slot.is_used() || !slot.descriptor.has(VRING_DESC_F_NEXT) {
                id = slot.descriptor.link;
            }
            let mark = if offset == len - 1 { END_OF_BATCH } else { 0 };
            self.entry(position.slot)[1]
                .store(upper_word(0, id, position.used_flags() | mark).to_le(), Release);
        }
        first.position.plus(len, self.size)
    }

    /// Goes back to the first chain behind the completions.
    pub(crate) fn rewind(&mut self) {
        (self.next_walk, self.next_accept) = (self.next_used, self.next_used);
    }

    pub(crate) fn has_run(&self) -> bool {
        self.next_used != Position::START || self.slot(self.size - 1).descriptor.flags != 0
    }

    pub(crate) fn used_position(&self) -> u16 {
        self.published_used.encode()
    }

    pub(crate) fn used_since(&self, earlier: u16) -> usize {
        self.published_used.since(Position::decode(earlier), self.size) as usize
    }

    /// The next descriptor of the chains that are being accepted, as the ring has it.
    #[inline]
    pub(crate) fn accept_descriptor(&mut self) -> [u64; 2] {
        let words = self.entry(self.next_accept.slot).each_ref().map(|word| word.load(Relaxed));
        self.next_accept = self.next_accept.plus(1, self.size);
        words.map(u64::from_le)
    }

    /// Makes unfinished descriptors the next in the ring. Returns false if it lacks none.
    pub(crate) fn put_back(&self, descriptors: &[[u64; 2]]) -> bool {
        if descriptors.len() > self.size as usize || self.offered(self.next_used).is_none() {
            return false;
        }
        // The first slot goes last, since it may hold the mark of a torn batch.
        for (offset, [address, rest]) in descriptors.iter().enumerate().rev() {
            let position = self.next_used.plus(offset as u32, self.size);
            let rest = rest & !upper_word(0, 0, LAP_FLAGS) | upper_word(0, 0, position.lap);
            let entry = self.entry(position.slot);
            entry[0].store(address.to_le(), Release);
            entry[1].store(rest.to_le(), Release);
        }
        true
    }
}

/// If the driver has taken back every completion and refilled its slot, the oldest slot is next.
fn start_of_full_ring(slots: &[Slot]) -> Option<Position> {
    let first = slots.first()?.position;
    let older = slots.iter().map(|slot| slot.position).find(|other| other.lap != first.lap);
    slots.iter().all(|slot| !slot.is_used()).then_some(older.unwrap_or(first))
}
