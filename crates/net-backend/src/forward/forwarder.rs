//! One poller's part of the network: a copy of every switch, and a way out to every port.

use std::time::Instant;

use gangway_poll::{Context, Task};
use gangway_switch::Switch;

use super::mailboxes::{Mailboxes, Note, PARCELS};
use super::port::{Egress, Port};
use crate::egress::Need;
use crate::frame::Frame;

/// The tag under which a forwarder watches a receive queue's kicks. Its mailboxes' bell has the tag 0.
pub(crate) fn kick_tag(port: usize, pair: usize) -> u64 {
    (port as u64 + 1) << 32 | pair as u64
}

pub(crate) struct Forwarder {
    pub(crate) ports: Vec<Port>,
    pub(crate) switches: Vec<Switch>,
    pub(crate) mailboxes: Mailboxes,
    /// The ports that have something to publish, or something pending.
    unsettled: Vec<usize>,
    alarm: Option<Instant>,
}

impl Forwarder {
    pub(crate) fn new(mailboxes: Mailboxes) -> Self {
        Self {
            ports: Vec::new(),
            switches: Vec::new(),
            mailboxes,
            unsettled: Vec::new(),
            alarm: None,
        }
    }

    pub(crate) fn add_port(&mut self, port: Port) {
        if port.info.switch == self.switches.len() {
            self.switches.push(Switch::default());
        }
        self.switches[port.info.switch].add(port.info.in_switch);
        match self.ports.get_mut(port.info.number) {
            Some(vacant) => *vacant = Port { listed: vacant.listed, ..port },
            None => self.ports.push(port),
        }
    }

    /// Hands the port's way out back, so that its files are not closed on a poller.
    pub(crate) fn remove_port(&mut self, number: usize) -> Egress {
        let port = &mut self.ports[number];
        self.switches[port.info.switch].remove(number);
        port.observers.clear();
        std::mem::replace(&mut port.egress, Egress::Removed)
    }

    /// Unpacks all that has arrived, and ships all that it can.
    pub(crate) fn clear_mailboxes(&mut self, now: Instant) {
        (0..PARCELS).for_each(|_| _ = self.unpack(now));
        self.settle(now);
    }

    /// Borrows a port, and makes sure that it is settled afterwards.
    #[inline]
    pub(crate) fn port(&mut self, number: usize) -> &mut Port {
        list(&mut self.ports[number], number, &mut self.unsettled)
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, to: usize, frame: &Frame<'_>, now: Instant) {
        list(&mut self.ports[to], to, &mut self.unsettled).send(frame, now, &mut self.mailboxes);
    }

    /// Shows receivers their frames. Returns whether something needs another look right away.
    pub(crate) fn settle(&mut self, now: Instant) -> bool {
        let mut all = Need::default();
        self.unsettled.retain(|&number| {
            let port = &mut self.ports[number];
            let need = port.settle(now);
            all.add_time(need.time);
            port.listed = need.buffers || need.time.is_some();
            port.listed
        });
        self.alarm = all.time;
        self.mailboxes.ship() || self.alarm.is_some_and(|alarm| alarm <= now)
    }

    /// Unpacks one parcel from each of the other pollers, and returns whether there was any.
    fn unpack(&mut self, now: Instant) -> bool {
        let mut any = false;
        for inlet in 0..self.mailboxes.inlet_count() {
            let Some(mut parcel) = self.mailboxes.collect(inlet) else { continue };
            while let Some((&note, bytes)) = parcel.front() {
                match note {
                    Note::Frame { port, queue, offload } => {
                        self.port(port).deliver(queue, &Frame::private(offload, bytes), now)
                    }
                    Note::Learned { port, station } => {
                        self.switches[self.ports[port].info.switch].learn(station, port, now);
                    }
                }
                parcel.pop();
            }
            self.mailboxes.give_back(inlet, parcel);
            any = true;
        }
        any
    }
}

#[inline(always)]
fn list<'a>(port: &'a mut Port, number: usize, unsettled: &mut Vec<usize>) -> &'a mut Port {
    if !port.listed {
        port.listed = true;
        unsettled.push(number);
    }
    port
}

impl Task for Forwarder {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        self.unpack(cx.now) | self.settle(cx.now)
    }

    fn park(&mut self) -> bool {
        let mut waiting = self.unsettled.iter();
        self.mailboxes.park()
            && waiting
                .all(|&number| self.ports[number].receiver().is_none_or(|(side, _)| side.park()))
    }

    fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    fn unpark(&mut self) {
        self.mailboxes.unpark();
        for &number in &self.unsettled {
            if let Some((receiver, _)) = self.ports[number].receiver() {
                receiver.unpark();
            }
        }
    }

    fn readable(&mut self, tag: u64) {
        if let Some(port) = (tag >> 32).checked_sub(1)
            && let Some((receiver, _)) = self.port(port as usize).receiver()
        {
            receiver.kicked(tag as u32 as usize);
        }
    }
}
