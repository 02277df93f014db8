//! One poller's part of the network: a copy of every switch, and a way out to every port.

use std::time::Instant;

use gangway_poll::{Account, Context, Task};
use gangway_switch::Switch;

use super::agenda::{Agenda, Hunger};
use super::mailboxes::{Mailboxes, Note, Parcel};
use super::port::{Egress, Port};
use crate::frame::{Frame, TURN_SEGMENTS};
use crate::options::Membership;

/// The most ports whose timers one turn sees to.
const TIMERS: usize = 4;

/// The tag under which a forwarder watches a receive queue's kicks. Its mailboxes' bell has the tag 0.
pub(crate) fn kick_tag(port: usize, pair: usize) -> u64 {
    (port as u64 + 1) << 32 | pair as u64
}

pub(crate) struct Forwarder {
    pub(crate) ports: Vec<Port>,
    pub(crate) switches: Vec<Switch>,
    pub(crate) mailboxes: Mailboxes,
    agenda: Agenda,
    /// A parcel that one turn was not enough for, with its inlet.
    opened: Option<(usize, Parcel)>,
}

impl Forwarder {
    pub(crate) fn new(mailboxes: Mailboxes) -> Self {
        let (ports, switches, agenda) = Default::default();
        Self { ports, switches, mailboxes, agenda, opened: None }
    }

    pub(crate) fn add_port(&mut self, port: Port) {
        let Membership { switch, port: in_switch } = port.membership.clone();
        self.switch(switch).add(in_switch);
        self.agenda.make_room_for(port.info.number);
        match self.ports.get_mut(port.info.number) {
            Some(vacant) => *vacant = port,
            None => self.ports.push(port),
        }
    }

    /// Hands the port's way out back, so that its files are not closed on a poller.
    pub(crate) fn remove_port(&mut self, number: usize) -> Egress {
        let port = &mut self.ports[number];
        self.switches[port.membership.switch].remove(number);
        port.observers.clear();
        std::mem::replace(&mut port.egress, Egress::Removed)
    }

    /// Changes a port's rules, or moves it to another switch.
    pub(crate) fn change_port(&mut self, new: Membership) {
        let number = new.port.number;
        let old = std::mem::replace(&mut self.ports[number].membership, new.clone());
        if old.switch != new.switch {
            self.switches[old.switch].remove(number);
        }
        self.switch(new.switch).change(new.port);
        if self.ports[number].is_away {
            self.set_away(number, true);
        }
    }

    /// Gives a port's addresses up while its guest runs elsewhere, or takes them back.
    pub(crate) fn set_away(&mut self, number: usize, is_away: bool) {
        self.ports[number].is_away = is_away;
        let Membership { switch, port } = &self.ports[number].membership;
        match is_away {
            true => self.switches[*switch].release_addresses(port),
            false => self.switches[*switch].claim_addresses(port),
        }
    }

    /// Drops the addresses that a port has learned.
    pub(crate) fn forget(&mut self, number: usize) {
        let Membership { switch, port } = &self.ports[number].membership;
        self.switches[*switch].forget(port);
    }

    fn switch(&mut self, number: usize) -> &mut Switch {
        self.switches.resize_with(self.switches.len().max(number + 1), Switch::default);
        &mut self.switches[number]
    }

    /// Unpacks all that has arrived, and ships all that it can.
    pub(crate) fn clear_mailboxes(&mut self, now: Instant) {
        for _ in 0..=self.mailboxes.capacity() {
            self.unpack(usize::MAX, now, |_| ());
        }
        self.settle(now);
    }

    /// Borrows a port, and makes sure that it is settled afterwards.
    #[inline]
    pub(crate) fn port(&mut self, number: usize) -> &mut Port {
        self.agenda.touch(number);
        &mut self.ports[number]
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, to: usize, frame: &Frame<'_>, now: Instant) {
        self.agenda.touch(to);
        self.ports[to].send(frame, now, &mut self.mailboxes);
    }

    /// Shows receivers their frames. Returns whether some have yet to leave for another poller.
    #[inline]
    pub(crate) fn settle(&mut self, now: Instant) -> bool {
        while let Some(number) = self.agenda.next_touched() {
            self.settle_port(number, now);
        }
        self.mailboxes.ship()
    }

    /// Returns whether the port has got on, and wants another look at once.
    #[inline]
    fn settle_port(&mut self, number: usize, now: Instant) -> bool {
        let need = self.ports[number].settle(now);
        let has_got_on = need.time.is_some_and(|time| time <= now);
        need.time.inspect(|&time| self.agenda.set_timer(number, time));
        match (need.buffers, self.agenda.hunger(number)) {
            (false, Hunger::None) => {}
            (false, _) => self.stop_waiting(number),
            (true, Hunger::Polled { until }) if now < until && !has_got_on => {}
            (true, Hunger::None | Hunger::Polled { .. }) if has_got_on => {
                self.agenda.start_polling(number, now)
            }
            (true, Hunger::None) => self.agenda.start_polling(number, now),
            // Another of its queues may have run dry since it last asked.
            (true, _) => _ = self.ask_for_kick(number, now),
        }
        has_got_on
    }

    /// Returns whether it is safe to wait for one.
    fn ask_for_kick(&mut self, number: usize, now: Instant) -> bool {
        let is_safe = self.ports[number].receiver().is_none_or(|(receiver, _)| receiver.park());
        self.agenda.stop_polling(number, Hunger::AwaitsKick);
        if !is_safe {
            self.stop_waiting(number);
            self.agenda.start_polling(number, now);
        }
        is_safe
    }

    fn stop_waiting(&mut self, number: usize) {
        if self.agenda.hunger(number) == Hunger::AwaitsKick
            && let Some((receiver, _)) = self.ports[number].receiver()
        {
            receiver.unpark();
        }
        self.agenda.stop_polling(number, Hunger::None);
    }

    /// Delivers about `limit` segments from other pollers, and returns whether there were any. `charge`
    /// is told whose they were, after each run from one port.
    #[inline]
    fn unpack(&mut self, limit: usize, now: Instant, mut charge: impl FnMut(&Account)) -> bool {
        let Some((inlet, mut parcel)) = self.opened.take().or_else(|| self.mailboxes.collect())
        else {
            return false;
        };
        let (mut segments, mut payer) = (0, None);
        while segments < limit
            && let Some((&note, bytes)) = parcel.front()
        {
            match note {
                Note::Frame { from, port, queue, offload } => {
                    if let Some(last) = payer.replace(from).filter(|&last| last != from) {
                        charge(&self.ports[last].info.status.account);
                    }
                    let frame = Frame::private(offload, bytes);
                    segments += frame.segments();
                    self.port(port).deliver(queue, &frame, now);
                }
                Note::Learned { port, station } => {
                    self.switches[self.ports[port].membership.switch].learn(station, port, now);
                }
            }
            parcel.pop();
        }
        if parcel.is_empty() {
            self.mailboxes.give_back(inlet, parcel);
        } else {
            self.opened = Some((inlet, parcel));
        }
        self.settle(now);
        payer.inspect(|&last| charge(&self.ports[last].info.status.account));
        true
    }
}

impl Task for Forwarder {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        let now = cx.now;
        let mut worked = self.unpack(TURN_SEGMENTS, now, |account| cx.charge(account));
        if self.agenda.first_timer().is_some_and(|time| time <= now) {
            for number in [(); TIMERS].map(|()| self.agenda.next_due(now)).into_iter().flatten() {
                worked |= self.settle_port(number, now);
                cx.charge(&self.ports[number].info.status.account);
            }
        }
        if let Some(number) = self.agenda.next_polled()
            && self.settle_port(number, now)
        {
            worked = true;
            cx.charge(&self.ports[number].info.status.account);
        }
        self.settle(now) || worked
    }

    fn park(&mut self) -> bool {
        while let Some(number) = self.agenda.next_polled() {
            if !self.ask_for_kick(number, Instant::now()) {
                return false;
            }
        }
        self.mailboxes.park()
    }

    fn alarm(&self) -> Option<Instant> {
        self.agenda.first_timer()
    }

    fn unpark(&mut self) {
        self.mailboxes.unpark();
    }

    fn readable(&mut self, tag: u64) {
        let Some(number) = (tag >> 32).checked_sub(1).map(|number| number as usize) else { return };
        if let Some((receiver, _)) = self.port(number).receiver() {
            receiver.kicked(tag as u32 as usize);
        }
        self.stop_waiting(number);
    }
}
