//! The task that serves one transmit queue.

use gangway_poll::{Context, Task, TaskId};
use gangway_reassembly::Checksum;
use gangway_session::Virtqueue;
use gangway_vring::Chain;

use crate::frame::{Frame, HEAD_LEN};
use crate::header::{Capabilities, HEADER_LEN};
use crate::switch::Switch;

/// Frames a turn.
const BATCH: usize = 32;

pub(crate) struct TxQueue {
    pub(crate) queue: Virtqueue,
    pub(crate) capabilities: Capabilities,
    pub(crate) switch: TaskId<Switch>,
    pub(crate) port: usize,
}

impl Task for TxQueue {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        if self.queue.fill(BATCH) == 0 {
            return false;
        }
        let ring = &mut self.queue.ring;
        for chain in ring.chains(0) {
            chain.readable.prefetch(HEADER_LEN + HEAD_LEN);
        }

        let now = cx.now;
        let mut ingress = cx.peer(self.switch).ingress(self.port, now);
        let mut private = [0; HEADER_LEN + HEAD_LEN];
        for Chain { readable: mut tail, .. } in ring.chains(0) {
            let head = &mut private[..tail.len().min(HEADER_LEN + HEAD_LEN)];
            tail.read(head);
            match &mut Frame::parse(head, Some(&tail).filter(|tail| !tail.is_empty())) {
                Some(frame) if self.capabilities.cover(frame.offload) => {
                    // Only a device may vouch for a checksum.
                    if frame.offload.checksum == Checksum::Valid {
                        frame.offload.checksum = Checksum::Unverified;
                    }
                    ingress.forward(frame);
                }
                _ => ingress.reject(),
            }
        }
        while let Some((head, _)) = ring.take() {
            ring.complete(head, 0);
        }
        ingress.finish();
        self.queue.publish();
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
