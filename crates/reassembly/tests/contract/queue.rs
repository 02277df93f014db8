//! A coalescer with a clock, and a record of what leaves it.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use gangway_packet::{Capabilities, Offload};
use gangway_reassembly::{Coalescer, Rules, Verdict, segment};

use crate::frames::{Segment, stream};
pub use crate::guest::{Delivered, Guest};

pub struct Queue {
    coalescer: Coalescer,
    guest: Guest,
}

impl Queue {
    pub fn new() -> Self {
        Self::with(Capabilities::ALL, Rules::default())
    }

    pub fn with(receiver: Capabilities, rules: Rules) -> Self {
        Self { coalescer: Coalescer::new(receiver, rules), guest: Guest::new() }
    }

    /// Has another flow pass in order, so that the next frames are merged in the guest's buffers.
    pub fn calmed(mut self) -> Self {
        let other = Segment { port: u16::MAX, ..Segment::first(false, 0, 10) };
        stream(other, 40).iter().for_each(|frame| self.push(frame));
        self.coalescer.flush_all(&mut self.guest);
        self.guest = Guest::new();
        self
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.push_as(Offload::default(), frame);
    }

    fn push_as(&mut self, offload: Offload, frame: &[u8]) {
        if self.coalescer.push(self.guest.now, offload, frame, &mut self.guest) == Verdict::Pass {
            self.guest.receive(offload, frame.to_vec());
        }
    }

    /// Looks at the coalescer only when it asks for that, as a sleeping poller does.
    pub fn wait(&mut self, micros: u64) {
        let end = self.guest.now + Duration::from_micros(micros);
        while let Some(deadline) = self.coalescer.deadline().filter(|&deadline| deadline <= end) {
            self.guest.now = self.guest.now.max(deadline);
            self.coalescer.flush_due(self.guest.now, &mut self.guest);
        }
        self.guest.now = end;
    }

    /// Looks at the coalescer only afterwards, as a busy poller does.
    pub fn look_after(&mut self, micros: u64) {
        self.guest.now += Duration::from_micros(micros);
        self.coalescer.flush_due(self.guest.now, &mut self.guest);
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.coalescer.set_rules(rules, &mut self.guest);
    }

    pub fn finish(mut self) -> Delivered {
        self.coalescer.flush_all(&mut self.guest);
        self.guest.delivered
    }
}

impl Deref for Queue {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}

impl DerefMut for Queue {
    fn deref_mut(&mut self) -> &mut Guest {
        &mut self.guest
    }
}

pub fn coalesce_as(offload: Offload, frames: &[Vec<u8>]) -> Delivered {
    let mut queue = Queue::new();
    frames.iter().for_each(|frame| queue.push_as(offload, frame));
    queue.finish()
}

pub fn coalesce(frames: &[Vec<u8>]) -> Delivered {
    coalesce_as(Offload::default(), frames)
}

pub fn unchanged(frames: &[Vec<u8>]) -> Delivered {
    frames.iter().map(|frame| (Offload::default(), frame.clone())).collect()
}

pub fn cut_up(delivered: Delivered) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for (offload, mut frame) in delivered {
        match offload.gso {
            Some(gso) => {
                segment(&mut frame, offload.checksum, gso, |piece| frames.push(piece.to_vec()))
                    .unwrap()
            }
            None => frames.push(frame),
        }
    }
    frames
}
