//! Takes a port's frames into its switch, a batch at a time.

use std::sync::Arc;
use std::time::Instant;

use gangway_packet::{MacAddress, Offload, ethernet};
use gangway_poll::Context;
use gangway_switch::{Exit, IpFilter, Refusal, Route, Tagging};
use gangway_vring::Window;

use super::express::Run;
use super::sender::{Leftover, Sender};
use crate::counters::Tally;
use crate::egress::{Landing, Receiver};
use crate::forward::{Forwarder, Note};
use crate::frame::{Frame, TURN_SEGMENTS};
use crate::options::Membership;
use crate::vlan;

/// A frame of more segments is not cut up in one turn. Linux sends such only with a tiny MSS.
const MAX_SEGMENTS_AT_ONCE: usize = 2 * TURN_SEGMENTS;

impl Sender {
    /// Begins a batch. `None` if the queue must first give another poller a moment to catch up.
    #[inline]
    pub(crate) fn begin<'a>(&'a mut self, cx: &'a mut Context<'_>) -> Option<Ingress<'a>> {
        let now = cx.now;
        self.begin_in(cx.peer(self.forwarder), now)
    }

    #[inline]
    pub(crate) fn begin_in<'a>(
        &'a mut self,
        forwarder: &'a mut Forwarder,
        now: Instant,
    ) -> Option<Ingress<'a>> {
        self.ticket.take_if(|ticket| forwarder.mailboxes.has_left(*ticket));
        forwarder.mailboxes.sender = self.port.number;
        let port = &forwarder.ports[self.port.number];
        let is_watched = self.port.tx_limits.is_on() || port.is_observed();
        let (switch, ip_filter) = (port.membership.switch, port.membership.port.ip_filter.clone());
        self.ticket.is_none().then(|| Ingress {
            is_watched,
            is_paused: false,
            switch,
            ip_filter,
            sender: self,
            forwarder,
            now,
            shortcut: None,
            segments: 0,
            tally: Tally::default(),
        })
    }
}

pub(crate) struct Ingress<'a> {
    sender: &'a mut Sender,
    pub(crate) forwarder: &'a mut Forwarder,
    pub(super) now: Instant,
    /// The Ethernet header of a frame of this batch that went unchanged to one port, and that port.
    shortcut: Option<([u8; ethernet::HEADER_LEN], usize)>,
    segments: usize,
    /// The port has a rate limit or an observer.
    is_watched: bool,
    /// It has reached that limit.
    is_paused: bool,
    switch: usize,
    ip_filter: Option<Arc<IpFilter>>,
    tally: Tally,
}

impl Ingress<'_> {
    /// Forwards a frame, or counts what was none. Returns whether the batch may go on.
    #[inline(always)]
    pub(crate) fn take(&mut self, frame: Option<&Frame<'_>>) -> bool {
        if self.is_watched {
            self.watch(frame);
        }
        match (frame, &self.shortcut) {
            (None, _) => self.tally.tx_dropped_malformed += 1,
            (Some(frame), Some((header, to)))
                if frame.ethernet_header() == Some(header) && self.is_routine(frame) =>
            {
                let to = *to;
                self.count(frame);
                self.send(to, frame);
            }
            (Some(frame), _) => self.switch(frame),
        }
        self.may_go_on()
    }

    /// Whether its Ethernet header is all that the switch would have to look at.
    #[inline(always)]
    fn is_routine(&self, frame: &Frame<'_>) -> bool {
        frame.segments() <= MAX_SEGMENTS_AT_ONCE
            && self
                .ip_filter
                .as_ref()
                .is_none_or(|it| it.passes_at_a_glance(frame.head, frame.offload.checksum))
    }

    #[inline(always)]
    pub(super) fn may_go_on(&self) -> bool {
        !self.is_paused
            && self.segments < TURN_SEGMENTS
            && self.forwarder.mailboxes.crowded.is_none()
            && !self.has_leftover()
    }

    /// Whether the last frame has yet to reach some of its ports.
    #[inline(always)]
    pub(crate) fn has_leftover(&self) -> bool {
        self.sender.leftover.is_some()
    }

    /// Does a turn's work on that frame.
    #[cold]
    pub(crate) fn carry_on(&mut self) {
        let Some(mut left) = self.sender.leftover.take().filter(|it| it.switch == self.switch)
        else {
            return;
        };
        self.forwarder.switches[self.switch].resume(&mut left.route);
        self.segments = 0;
        while self.segments < TURN_SEGMENTS {
            let (piece, route) = left.piece();
            match self.next_exit(route) {
                Some(exit) => self.pass(exit, &piece),
                None if left.advance() => {}
                None => return,
            }
        }
        self.sender.leftover = Some(left);
    }

    /// The guest behind the port `to`, if nothing needs a frame's bytes on their way there.
    #[inline(always)]
    pub(super) fn open_receiver(&mut self, to: usize) -> Option<(&mut Receiver, &mut Tally)> {
        self.forwarder.port(to).open_receiver().filter(|_| !self.is_watched)
    }

    /// Forwards a frame that has landed in the buffers of the port `to`, if it belongs there as it
    /// is. Otherwise nothing is counted, and the caller must `take` a copy.
    #[inline]
    pub(super) fn take_landed(&mut self, to: usize, landing: Landing, frame: &Frame<'_>) -> bool {
        let is_accepted = self.leads_to(to, frame)
            && (self.forwarder.port(to).receiver())
                .is_some_and(|(receiver, tally)| receiver.accept(landing, frame, tally));
        if is_accepted {
            self.count(frame);
            self.segments += frame.segments();
        }
        is_accepted
    }

    /// Whether the frame goes unchanged to this port, and to no other.
    #[inline]
    fn leads_to(&mut self, port: usize, frame: &Frame<'_>) -> bool {
        if let Some((header, to)) = &self.shortcut
            && frame.ethernet_header() == Some(header)
        {
            return *to == port;
        }
        let Ok(mut route) = self.route(frame) else { return false };
        let exits = [(); 2].map(|()| self.next_exit(&mut route));
        let is_only_exit = exits == [Some(Exit { port, tagging: Tagging::Keep }), None];
        if is_only_exit {
            self.remember(frame, &route, port);
        }
        is_only_exit
    }

    /// Lets frames with the same Ethernet header skip the switch.
    #[inline]
    fn remember(&mut self, frame: &Frame<'_>, route: &Route, only_exit: usize) {
        if !route.is_tagged {
            self.shortcut = frame.ethernet_header().map(|header| (*header, only_exit));
        }
    }

    #[inline(never)]
    fn watch(&mut self, frame: Option<&Frame<'_>>) {
        let (port, prepaid) =
            (&self.forwarder.ports[self.sender.port.number], self.sender.prepaid.take());
        if let Some(frame) = frame {
            if port.is_observed() {
                port.show(frame);
            }
            port.info.tx_limits.charge(frame.cost().beyond(prepaid.unwrap_or_default()), self.now);
        }
        self.is_paused = !port.info.tx_limits.is_open(self.now);
    }

    /// Forwards the frames from the chain `first` on that can go the way of the last, if that leads
    /// straight into a guest's ring. Returns how many.
    #[inline(always)]
    pub(super) fn take_run(&mut self, window: &Window, first: usize, has_offload: bool) -> usize {
        let Some((link, to)) = self.shortcut.filter(|_| first < window.len()) else { return 0 };
        let receiver = self.forwarder.port(to).open_receiver().filter(|_| !self.is_watched);
        let Some((receiver, tally)) = receiver else { return 0 };
        let run = Run { link, has_offload, ip_filter: self.ip_filter.as_deref(), window, first };
        let moved = run.forward(receiver, self.now, tally);
        self.tally.tx_frames += moved.frames as u64;
        self.tally.tx_bytes += moved.bytes as u64;
        self.segments += moved.frames;
        moved.frames
    }

    #[inline(always)]
    fn count(&mut self, frame: &Frame<'_>) {
        self.tally.tx_frames += 1;
        self.tally.tx_bytes += frame.len as u64;
    }

    #[inline(always)]
    fn send(&mut self, to: usize, frame: &Frame<'_>) {
        self.segments += frame.segments();
        self.forwarder.send(to, frame, self.now);
    }

    #[inline]
    fn route(&mut self, frame: &Frame<'_>) -> Result<Route, Refusal> {
        let Membership { switch, port } = &self.forwarder.ports[self.sender.port.number].membership;
        let route =
            self.forwarder.switches[*switch].route(port, frame.head, &frame.offload, self.now)?;
        if let Some(station) = route.news {
            self.shortcut = None;
            self.forwarder.mailboxes.tell_all(Note::Learned { port: port.number, station });
        }
        Ok(route)
    }

    #[inline]
    fn next_exit(&self, route: &mut Route) -> Option<Exit> {
        self.forwarder.switches[self.switch].next_exit(route)
    }

    #[inline(never)]
    fn switch(&mut self, frame: &Frame<'_>) {
        let mut route = match self.route(frame) {
            Ok(route) => route,
            Err(refusal) => return self.refuse(refusal, frame),
        };
        self.count(frame);
        if frame.segments() > MAX_SEGMENTS_AT_ONCE && self.would_be_cut(frame, route) {
            self.sender.leftover = Some(Leftover::in_segments(frame, self.switch, route));
            return;
        }

        let (mut takers, mut unchanged_to) = (0, None);
        loop {
            let progress = route;
            let Some(exit) = self.next_exit(&mut route) else { break };
            if takers > 0 && self.segments >= TURN_SEGMENTS {
                self.sender.leftover = Some(Leftover::whole(frame, self.switch, progress));
                return;
            }
            takers += 1;
            unchanged_to = (exit.tagging == Tagging::Keep).then_some(exit.port);
            self.pass(exit, frame);
        }
        if let (1, Some(to)) = (takers, unchanged_to) {
            self.remember(frame, &route, to);
        }
    }

    #[cold]
    fn would_be_cut(&self, frame: &Frame<'_>, mut route: Route) -> bool {
        let mut exits = std::iter::from_fn(|| self.next_exit(&mut route));
        exits.any(|exit| !self.forwarder.ports[exit.port].takes(&frame.offload))
    }

    /// Sends the frame with the tag that the port expects.
    fn pass(&mut self, Exit { port, tagging }: Exit, frame: &Frame<'_>) {
        let tag = match tagging {
            Tagging::Keep => return self.send(port, frame),
            Tagging::Add(vlan) => Some(vlan),
            Tagging::Remove => None,
        };
        if vlan::retag(frame, tag, |frame| self.send(port, frame)).is_none() {
            self.forwarder.port(port).tally.rx_dropped_unfit += 1;
        }
    }

    #[cold]
    fn refuse(&mut self, refusal: Refusal, frame: &Frame<'_>) {
        match refusal {
            Refusal::Malformed => self.tally.tx_dropped_malformed += 1,
            Refusal::Tagged => self.tally.tx_dropped_vlan += 1,
            Refusal::Spoofed => self.refuse_source(frame),
            Refusal::Down => self.tally.tx_dropped_link_down += 1,
            Refusal::LinkLocal => self.tally.tx_dropped_link_local += 1,
            Refusal::IpSpoofed => self.tally.tx_dropped_ip_spoofed += 1,
            Refusal::IpService => self.tally.tx_dropped_ip_service += 1,
            Refusal::IpUnchecked => self.tally.tx_dropped_ip_unchecked += 1,
            Refusal::Isolated => self.tally.tx_dropped_isolated += 1,
            Refusal::Local => self.answer(frame),
        }
    }

    /// The usual cause is a VMM that has given its guest another address, so the log names it once.
    fn refuse_source(&mut self, frame: &Frame<'_>) {
        self.tally.tx_dropped_spoofed += 1;
        if let [_, source, ..] = *frame.head.as_chunks().0
            && !std::mem::replace(&mut self.sender.has_spoofed, true)
        {
            let source = MacAddress::new(source);
            let complaint = format_args!("drops frames from {source}, which mac= forbids it");
            self.sender.port.status.warn(complaint);
        }
    }

    /// No frame of this type goes further, so no guest gets an answer that is not ours.
    fn answer(&mut self, frame: &Frame<'_>) {
        let port = self.sender.port.number;
        let receiver = self.forwarder.ports[port].receiver();
        match receiver.and_then(|(receiver, _)| receiver.state.answer(frame.head)) {
            Some(answer) => {
                self.tally.rule_frames += 1;
                self.send(port, &Frame::private(Offload::default(), &answer));
            }
            None => self.tally.tx_dropped_malformed += 1,
        }
    }

    /// Shows the receivers the batch.
    pub(crate) fn finish(mut self) {
        (self.sender.ticket, self.sender.prepaid) = (self.forwarder.mailboxes.crowded.take(), None);
        self.forwarder.settle(self.now);
        self.tally.flush(&self.sender.port.counters);
    }
}
