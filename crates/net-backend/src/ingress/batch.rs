//! Takes a port's frames into its switch, a batch at a time.

use std::sync::Arc;
use std::time::Instant;

use gangway_packet::Offload;
use gangway_packet::ethernet;
use gangway_poll::{Context, Pause, TaskId};
use gangway_switch::{Exit, Refusal, Route, Tagging};
use gangway_vring::Window;

use super::express::Run;
use crate::counters::Tally;
use crate::egress::{Landing, Receiver};
use crate::forward::{Forwarder, Note, Ticket};
use crate::frame::Frame;
use crate::options::PortInfo;
use crate::vlan;

/// A turn ends once it has handed receivers this many segments. A large frame may have to be cut
/// up, and a flooded one is copied for each port, so a count of frames would bound nothing.
const TURN_SEGMENTS: usize = 256;

/// One of the queues through which a port sends.
pub(crate) struct Sender {
    forwarder: TaskId<Forwarder>,
    pub(crate) port: Arc<PortInfo>,
    /// A crowded parcel that has to leave before this queue goes on.
    ticket: Option<Ticket>,
    pub(crate) pause: Pause,
}

impl Sender {
    pub(crate) fn new(forwarder: TaskId<Forwarder>, port: Arc<PortInfo>) -> Self {
        let pause = Pause::new(&port.tx_limits, Instant::now());
        Self { forwarder, port, ticket: None, pause }
    }

    #[inline]
    pub(crate) fn is_paused(&mut self, now: Instant) -> bool {
        self.pause.lasts(&self.port.tx_limits, now)
    }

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
        self.ticket.is_none().then(|| Ingress {
            is_watched: self.port.tx_limits.is_on()
                || forwarder.ports[self.port.number].is_observed(),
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
    tally: Tally,
}

impl Ingress<'_> {
    /// Forwards a frame, or counts what was none. Returns whether the batch may go on.
    #[inline(always)]
    pub(crate) fn take(&mut self, frame: Option<&Frame<'_>>) -> bool {
        let Some(frame) = frame else {
            self.tally.tx_dropped_malformed += 1;
            return true;
        };
        if self.is_watched {
            self.watch(frame);
        }
        match &self.shortcut {
            Some((header, to)) if frame.ethernet_header() == Some(header) => {
                let to = *to;
                self.count(frame);
                self.send(to, frame);
            }
            _ => self.switch(frame),
        }
        self.may_go_on()
    }

    #[inline(always)]
    pub(super) fn may_go_on(&self) -> bool {
        let is_paused = self.is_watched && self.sender.pause.is_on();
        !is_paused && self.segments < TURN_SEGMENTS && self.forwarder.mailboxes.crowded.is_none()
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
        if is_only_exit && !route.is_tagged {
            self.shortcut = frame.ethernet_header().map(|header| (*header, port));
        }
        is_only_exit
    }

    #[inline(never)]
    fn watch(&mut self, frame: &Frame<'_>) {
        let port = &self.forwarder.ports[self.sender.port.number];
        if port.is_observed() {
            port.show(frame);
        }
        frame.charge(&port.info.tx_limits, self.now);
        self.sender.pause = Pause::new(&port.info.tx_limits, self.now);
    }

    /// Forwards the frames from the chain `first` on that can go the way of the last, if that leads
    /// straight into a guest's ring. Returns how many.
    #[inline(always)]
    pub(super) fn take_run(&mut self, window: &Window, first: usize, has_offload: bool) -> usize {
        let Some((link, to)) = self.shortcut.filter(|_| first < window.len()) else { return 0 };
        let now = self.now;
        let Some((receiver, tally)) = self.open_receiver(to) else { return 0 };
        let moved = Run { link, has_offload, window, first }.forward(receiver, now, tally);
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
        let port = &self.sender.port;
        let switch = &mut self.forwarder.switches[port.switch];
        let route = switch.route(&port.in_switch, frame.head, frame.offload.checksum, self.now)?;
        if let Some(station) = route.news {
            self.shortcut = None;
            self.forwarder.mailboxes.tell_all(Note::Learned { port: port.number, station });
        }
        Ok(route)
    }

    #[inline]
    fn next_exit(&self, route: &mut Route) -> Option<Exit> {
        self.forwarder.switches[self.sender.port.switch].next_exit(route)
    }

    #[inline(never)]
    fn switch(&mut self, frame: &Frame<'_>) {
        let mut route = match self.route(frame) {
            Ok(route) => route,
            Err(refusal) => return self.refuse(refusal, frame),
        };
        self.count(frame);

        let (mut takers, mut unchanged_to) = (0, None);
        while let Some(exit) = self.next_exit(&mut route) {
            takers += 1;
            unchanged_to = (exit.tagging == Tagging::Keep).then_some(exit.port);
            self.pass(exit, frame);
        }
        if takers == 1 && !route.is_tagged {
            self.shortcut = frame.ethernet_header().copied().zip(unchanged_to);
        }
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
            Refusal::Spoofed => self.tally.tx_dropped_spoofed += 1,
            Refusal::Local => self.answer(frame),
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
        self.sender.ticket = self.forwarder.mailboxes.crowded.take();
        self.forwarder.settle(self.now);
        self.tally.flush(&self.sender.port.counters);
    }
}
