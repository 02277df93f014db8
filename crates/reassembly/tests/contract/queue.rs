//! A coalescer with a clock, and a record of what leaves it.

use std::time::{Duration, Instant};

use gangway_packet::{Capabilities, Offload};
use gangway_reassembly::{Coalescer, Output, Rules, Verdict, segment};

pub type Delivered = Vec<(Offload, Vec<u8>)>;

pub struct Queue {
    coalescer: Coalescer,
    now: Instant,
    pub delivered: Delivered,
}

fn keep(delivered: &mut Delivered) -> impl FnMut(Output<'_>) {
    |Output { offload, head, tail, .. }| {
        delivered
            .push((offload, [head].into_iter().chain(tail.iter()).collect::<Vec<_>>().concat()))
    }
}

impl Queue {
    pub fn new() -> Self {
        Self::with(Capabilities::ALL, Rules::default())
    }

    pub fn with(receiver: Capabilities, rules: Rules) -> Self {
        Self {
            coalescer: Coalescer::new(receiver, rules),
            now: Instant::now(),
            delivered: Vec::new(),
        }
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.push_as(Offload::default(), frame);
    }

    fn push_as(&mut self, offload: Offload, frame: &[u8]) {
        if self.coalescer.push(self.now, offload, frame, keep(&mut self.delivered)) == Verdict::Pass
        {
            self.delivered.push((offload, frame.to_vec()));
        }
    }

    pub fn wait(&mut self, micros: u64) {
        self.now += Duration::from_micros(micros);
        self.coalescer.flush_due(self.now, keep(&mut self.delivered));
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.coalescer.set_rules(rules, keep(&mut self.delivered));
    }

    pub fn finish(mut self) -> Delivered {
        self.coalescer.flush_all(keep(&mut self.delivered));
        self.delivered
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
