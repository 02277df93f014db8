//! A learning Ethernet switch.

use std::sync::Arc;
use std::time::Instant;

use gangway_poll::{Context, Pool, Task, TaskHandle};
use gangway_reassembly::FrameSource;

use crate::frame::Frame;
use crate::mac::MacTable;
use crate::port::Port;
use crate::receive::Need;
use crate::{MacAddress, Tally};

/// A switch, for adding ports to it.
#[derive(Clone)]
pub struct SwitchHandle(pub(crate) Arc<TaskHandle<Switch>>);

impl SwitchHandle {
    /// Starts an empty switch on the least loaded poller.
    pub fn start(pollers: &Pool) -> Self {
        Self(Arc::new(pollers.least_loaded().attach(Switch::default(), None)))
    }

    /// Returns the new port's number.
    pub(crate) fn add_port(&self, port: Port, mac: Option<MacAddress>) -> usize {
        self.0.call(move |switch, _| {
            switch.macs.add_port(mac);
            switch.ports.push(port);
            switch.ports.len() - 1
        })
    }
}

/// The tag under which the switch watches a receive queue's kicks.
pub(crate) fn kick_tag(port: usize, queue: usize) -> u64 {
    (port as u64) << 32 | queue as u64
}

#[derive(Default)]
pub(crate) struct Switch {
    ports: Vec<Port>,
    pub(crate) macs: MacTable,
    /// The ports that have something to publish, or something pending.
    unsettled: Vec<usize>,
}

impl Switch {
    /// Borrows a port, and makes sure that it is settled afterwards.
    #[inline]
    pub(crate) fn port(&mut self, number: usize) -> &mut Port {
        let port = &mut self.ports[number];
        if !port.listed {
            port.listed = true;
            self.unsettled.push(number);
        }
        port
    }

    /// Passes on what the port `from` has sent, which is `None` if it was no valid frame. Receivers
    /// see it at the next `settle`.
    #[inline]
    pub(crate) fn forward(
        &mut self,
        from: usize,
        frame: Option<&Frame<'_>>,
        now: Instant,
        tally: &mut Tally,
    ) {
        let Some(frame) = frame.filter(|frame| frame.source().is_individual()) else {
            return tally.tx_dropped_malformed += 1;
        };
        if !self.macs.learn(frame.source(), from) {
            return tally.tx_dropped_spoofed += 1;
        }
        tally.tx_frames += 1;
        tally.tx_bytes += frame.total_len() as u64;
        let destinations =
            self.macs.owner(frame.destination()).map_or(0..self.ports.len(), |to| to..to + 1);
        for to in destinations {
            if to != from {
                self.port(to).send(frame, now);
            }
        }
    }

    /// Ends a batch. Returns whether a port needs another look right away.
    pub(crate) fn settle(&mut self, now: Instant) -> bool {
        let mut busy = false;
        self.unsettled.retain(|&number| {
            let port = &mut self.ports[number];
            let need = port.settle(now);
            busy |= need == Need::Time;
            port.listed = need != Need::Nothing;
            port.listed
        });
        busy
    }
}

impl Task for Switch {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        self.settle(cx.now)
    }

    fn park(&mut self) -> bool {
        self.unsettled.iter().all(|&number| self.ports[number].receiver.park())
    }

    fn unpark(&mut self) {
        for &number in &self.unsettled {
            self.ports[number].receiver.unpark();
        }
    }

    fn readable(&mut self, tag: u64) {
        self.ports[(tag >> 32) as usize].receiver.count_kicks(tag as u32 as usize);
    }
}
