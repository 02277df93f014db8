//! The task that serves one transmit queue.

use std::time::Instant;

use gangway_packet::{Capabilities, Checksum};
use gangway_poll::{Context, Task};
use gangway_session::Virtqueue;
use gangway_vring::Chain;

use super::sender::Sender;
use crate::frame::{Frame, HEAD_LEN, MAX_FRAME_LEN, Tail};
use crate::header::HEADER_LEN;

/// Frames a turn.
const BATCH: usize = 32;

pub(crate) struct TxTask {
    pub(crate) queue: Virtqueue,
    pub(crate) capabilities: Capabilities,
    pub(crate) sender: Sender,
}

impl TxTask {
    #[inline]
    fn send_batch(&mut self, cx: &mut Context<'_>) -> bool {
        // An earlier turn may have left chains that it checked and did not take.
        if self.queue.ring.window().is_empty() && self.queue.fill(BATCH) == 0 {
            return false;
        }
        let window = self.queue.ring.window();
        let first_len = window
            .chain(0)
            .map(|it| it.readable.len().saturating_sub(HEADER_LEN).min(MAX_FRAME_LEN));
        if !self.sender.may_send(first_len, cx.now) {
            return false;
        }
        for chain in window.chains(0) {
            chain.readable.prefetch(HEADER_LEN + HEAD_LEN);
        }

        let Some(mut ingress) = self.sender.begin(cx) else { return true };
        let mut private = [0; HEADER_LEN + HEAD_LEN];
        let mut taken = 0;
        while let Some(Chain { readable: mut rest, .. }) = window.chain(taken) {
            let head = &mut private[..rest.len().min(HEADER_LEN + HEAD_LEN)];
            rest.read(head);
            let tail = if rest.is_empty() { Tail::None } else { Tail::Guest(&rest) };
            let mut frame =
                Frame::parse(head, tail).filter(|frame| self.capabilities.cover(&frame.offload));
            // Only a device may vouch for a checksum.
            if let Some(Frame { offload, .. }) = &mut frame
                && offload.checksum == Checksum::Valid
            {
                offload.checksum = Checksum::Unverified;
            }
            taken += 1;
            if !ingress.take(frame.as_ref()) {
                break;
            }
            taken += ingress.take_run(window, taken, self.capabilities.checksum);
        }
        // A frame counts as sent only once it has reached all its ports.
        self.queue.ring.complete_read(taken - usize::from(ingress.has_leftover()));
        ingress.finish();
        true
    }

    #[cold]
    fn carry_on(&mut self, cx: &mut Context<'_>) -> bool {
        if let Some(mut ingress) = self.sender.begin(cx) {
            ingress.carry_on();
            self.queue.ring.complete_read((!ingress.has_leftover()).into());
            ingress.finish();
        }
        true
    }

    #[cold]
    fn discard_batch(&mut self) -> bool {
        let count = self.queue.fill(BATCH);
        self.queue.ring.complete_read(count);
        self.sender.port.counters.tx_dropped_disabled.add(count as u64);
        count > 0
    }
}

impl Task for TxTask {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        let worked = if self.sender.leftover.is_some() {
            self.carry_on(cx)
        } else if self.queue.is_retired {
            self.discard_batch()
        } else {
            self.send_batch(cx)
        };
        self.queue.publish(cx.now);
        worked
    }

    fn park(&mut self) -> bool {
        self.sender.gate.is_closed() || self.queue.park()
    }

    fn alarm(&self) -> Option<Instant> {
        self.sender.gate.alarm().into_iter().chain(self.queue.interrupt_due()).min()
    }

    fn unpark(&mut self) {
        self.queue.unpark();
    }

    fn readable(&mut self, _: u64) {
        self.queue.count_kicks();
    }

    fn wind_down(&mut self) -> bool {
        self.sender.leftover.is_none()
    }
}
