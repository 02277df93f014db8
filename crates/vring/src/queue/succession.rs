//! Takes a ring over from an earlier back end, and prepares for a later one.

use std::ops::Range;
use std::sync::Arc;

use super::{Queue, Ring};
use crate::dirty::Tracker;
use crate::{DirtyLog, Journal};

impl Queue {
    /// For a base that may be out of date. Call it first.
    pub fn find_position(&mut self, completes_in_order: bool) {
        if let Ring::Packed(ring) = &mut self.ring {
            ring.find_position(completes_in_order);
        }
    }

    /// Whether the ring shows traces of earlier completions.
    pub fn has_run(&self) -> bool {
        match &self.ring {
            Ring::Split(ring) => ring.used_position() != 0,
            Ring::Packed(ring) => ring.has_run(),
        }
    }

    /// Marks all writes from now on in `log`, where the ring's used part is at `used_address`.
    pub fn track_writes(&mut self, log: Arc<DirtyLog>, used_address: Option<u64>) {
        let is_packed = matches!(self.ring, Ring::Packed(_));
        let [descriptors, _, used] = self.layout.part_lens(is_packed);
        let used = used_address.map(|start| start..start.saturating_add(used.into()));
        let table = self.guest_range(self.layout.descriptors, descriptors).filter(|_| is_packed);
        self.tracker = Some(Tracker::new(log, used.into_iter().chain(table).collect()));
    }

    /// Records all accepted chains from now on, and first puts back into the ring what `journal`
    /// has from an earlier process. Returns how many entries that was, or `None` if they belong to
    /// another ring and have been dropped.
    pub fn keep_journal(&mut self, mut journal: Journal) -> Option<usize> {
        let position = self.used_position();
        let restored = match &self.ring {
            Ring::Split(ring) => {
                let used_since = |earlier| position.wrapping_sub(earlier).into();
                journal.recover(position, used_since, |heads| ring.put_back(heads))
            }
            Ring::Packed(ring) => journal.recover(
                position,
                |earlier| ring.used_since(earlier),
                |all| ring.put_back(all),
            ),
        };
        if let (Ring::Split(_), Some(1..)) = (&self.ring, restored) {
            let available =
                self.guest_range(self.layout.available, self.layout.part_lens(false)[1]);
            self.tracker.iter_mut().for_each(|tracker| tracker.ring.extend(available.clone()));
        }
        self.journal = Some(journal);
        restored
    }

    /// Makes the chains that were accepted and not answered the next in the ring, so that
    /// [`base`](Self::base) covers them. It takes a journal. Publish first, and serve no more after.
    pub fn put_back_unanswered(&mut self) {
        let Some(journal) = self.journal.take_if(|journal| journal.has_unanswered()) else {
            return;
        };
        if self.keep_journal(journal).is_some() {
            self.window.take(usize::MAX);
            match &mut self.ring {
                Ring::Split(ring) => ring.rewind(),
                Ring::Packed(ring) => ring.rewind(),
            }
        }
    }

    fn guest_range(&self, vmm_address: u64, len: u32) -> Option<Range<u64>> {
        let memory = &self.window.walker.memory;
        memory.guest_range(memory.resolve_vmm(vmm_address, len.into())?, len as usize)
    }
}
