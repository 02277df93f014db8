//! A learning Ethernet switch.

use std::ops::Range;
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

    /// Begins a batch of frames from `port`.
    pub(crate) fn ingress(&mut self, port: usize, now: Instant) -> Ingress<'_> {
        Ingress { switch: self, port, now, last_route: None, tally: Tally::default() }
    }

    /// Shows receivers their frames. Returns whether a port needs another look right away.
    fn settle(&mut self, now: Instant) -> bool {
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

/// One batch of frames from one port.
pub(crate) struct Ingress<'a> {
    switch: &'a mut Switch,
    port: usize,
    now: Instant,
    /// The last frame's addresses, and the ports that they lead to.
    last_route: Option<([[u8; 6]; 2], Range<usize>)>,
    tally: Tally,
}

impl Ingress<'_> {
    #[inline(always)]
    pub(crate) fn forward(&mut self, frame: &Frame<'_>) {
        let destinations = match &self.last_route {
            Some((addresses, destinations)) if *addresses == frame.addresses() => {
                destinations.clone()
            }
            _ => match self.route(frame.addresses()) {
                Some(destinations) => destinations,
                None => return,
            },
        };
        self.tally.tx_frames += 1;
        self.tally.tx_bytes += frame.total_len() as u64;
        for to in destinations {
            if to != self.port {
                self.switch.port(to).send(frame, self.now);
            }
        }
    }

    /// Returns `None`, and counts the drop, if the port may not send from this source.
    fn route(&mut self, addresses: [[u8; 6]; 2]) -> Option<Range<usize>> {
        let [destination, source] = addresses.map(MacAddress::new);
        if !source.is_individual() {
            self.reject();
            return None;
        }
        if !self.switch.macs.learn(source, self.port) {
            self.tally.tx_dropped_spoofed += 1;
            return None;
        }
        let ports =
            self.switch.macs.owner(destination).map_or(0..self.switch.ports.len(), |to| to..to + 1);
        self.last_route = Some((addresses, ports.clone()));
        Some(ports)
    }

    /// Counts something that was no valid frame.
    pub(crate) fn reject(&mut self) {
        self.tally.tx_dropped_malformed += 1;
    }

    /// Shows the receivers the batch.
    pub(crate) fn finish(mut self) {
        self.switch.settle(self.now);
        self.tally.flush(&self.switch.ports[self.port].counters);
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
