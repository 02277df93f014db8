//! The task that serves one transmit queue.

use std::sync::Arc;

use gangway_poll::{Context, Task, TaskId};
use gangway_reassembly::Checksum;
use gangway_session::Virtqueue;

use crate::frame::{Frame, HEAD_LEN};
use crate::header::{Capabilities, HEADER_LEN};
use crate::switch::Switch;
use crate::{NetCounters, Tally};

/// Frames a turn.
const BATCH: usize = 32;

pub(crate) struct TxQueue {
    pub(crate) queue: Virtqueue,
    pub(crate) capabilities: Capabilities,
    pub(crate) switch: TaskId<Switch>,
    pub(crate) port: usize,
    pub(crate) counters: Arc<NetCounters>,
}

impl Task for TxQueue {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        let count = self.queue.fill(BATCH);
        if count == 0 {
            return false;
        }
        let ring = &mut self.queue.ring;
        for chain in (0..count).filter_map(|index| ring.chain(index)) {
            chain.readable.prefetch(HEADER_LEN + HEAD_LEN);
        }

        let now = cx.now;
        let switch = cx.peer(self.switch);
        let mut tally = Tally::default();
        let mut private = [0; HEADER_LEN + HEAD_LEN];
        while let Some(chain) = ring.chain(0) {
            let (head, mut bytes) = (chain.head, chain.readable);
            let len = bytes.read(&mut private);
            let mut frame =
                Frame::parse(&private[..len], Some(bytes).filter(|tail| !tail.is_empty()))
                    .filter(|frame| self.capabilities.cover(frame.offload));
            // Only a device may vouch for a checksum.
            if let Some(frame) = &mut frame
                && frame.offload.checksum == Checksum::Valid
            {
                frame.offload.checksum = Checksum::Unverified;
            }
            switch.forward(self.port, frame.as_ref(), now, &mut tally);
            ring.take();
            ring.complete(head, 0);
        }
        switch.settle(now);
        self.queue.publish();
        tally.flush(&self.counters);
        true
    }

    fn park(&mut self) -> bool {
        self.queue.park()
    }

    fn unpark(&mut self) {
        self.queue.unpark();
    }

    fn readable(&mut self, _: u64) {
        self.queue.count_kicks();
    }
}
