//! One poller's way out to a port.

use std::sync::Arc;
use std::time::Instant;

use gangway_packet::Offload;
use gangway_reassembly::FrameSource;

use super::mailboxes::{Mailboxes, Note};
use crate::counters::Tally;
use crate::egress::{Need, Receiver, TapWriter, Target, XdpSockets};
use crate::frame::Frame;
use crate::options::{Membership, PortInfo};

/// Is shown each frame that a port sends, or that the switch hands it. It runs on the pollers, and
/// must not wait.
pub type Observer = Arc<dyn Fn(&[u8]) + Send + Sync>;

pub(crate) enum Egress {
    Guest(Receiver),
    Tap(TapWriter),
    Xdp(XdpSockets),
    /// The uplink has no queue here, but has one with this forwarder.
    Elsewhere(usize),
    /// Its TAP is missing.
    Unplugged,
    Removed,
}

pub(crate) struct Port {
    pub(crate) info: Arc<PortInfo>,
    pub(crate) egress: Egress,
    pub(crate) tally: Tally,
    pub(crate) membership: Membership,
    /// Its guest runs elsewhere, so its addresses may turn up behind other ports.
    pub(crate) is_away: bool,
    pub(crate) observers: Vec<(u64, Observer)>,
}

impl Port {
    pub(crate) fn new(info: Arc<PortInfo>, membership: Membership, egress: Egress) -> Self {
        Self {
            info,
            egress,
            tally: Tally::default(),
            membership,
            is_away: false,
            observers: Vec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn is_observed(&self) -> bool {
        !self.observers.is_empty()
    }

    #[cold]
    pub(crate) fn show(&self, frame: &Frame<'_>) {
        let mut bytes = vec![0; frame.len];
        frame.copy_out(&mut bytes);
        self.observers.iter().for_each(|(_, observer)| observer(&bytes));
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, frame: &Frame<'_>, now: Instant, mailboxes: &mut Mailboxes) {
        if self.membership.port.is_down {
            return self.tally.rx_dropped_link_down += 1;
        }
        let limits = &self.info.rx_limits;
        if limits.is_on() {
            if !limits.is_open(now) {
                return self.tally.rx_dropped_rate += 1;
            }
            limits.charge(frame.cost(), now);
        }
        if self.is_observed() {
            self.show(frame);
        }
        let (forwarder, queue) = match &mut self.egress {
            Egress::Guest(receiver) => match receiver.steer(frame, &mut self.tally) {
                Some(Target::Here { position }) => {
                    return receiver.receive(position, frame, now, &mut self.tally);
                }
                Some(Target::Elsewhere { forwarder, pair }) => (forwarder, pair),
                None => return self.tally.rx_dropped_offline += 1,
            },
            Egress::Elsewhere(forwarder) => (*forwarder, 0),
            Egress::Tap(_) | Egress::Xdp(_) | Egress::Unplugged | Egress::Removed => {
                return self.deliver(0, frame, now);
            }
        };
        let note = Note::Frame {
            from: mailboxes.sender,
            port: self.info.number,
            queue,
            offload: frame.offload,
        };
        self.tally.rx_dropped_busy += u64::from(!mailboxes.send(forwarder, note, frame));
    }

    /// The guest that would get any frame at once, with no limit or observer in between.
    #[inline(always)]
    pub(crate) fn open_receiver(&mut self) -> Option<(&mut Receiver, &mut Tally)> {
        let is_plain =
            !self.info.rx_limits.is_on() && !self.is_observed() && !self.membership.port.is_down;
        self.receiver().filter(|_| is_plain)
    }

    /// Whether such a frame is sure to need no cutting.
    pub(crate) fn takes(&self, offload: &Offload) -> bool {
        match &self.egress {
            Egress::Guest(receiver) => receiver.takes(offload),
            Egress::Tap(tap) => tap.capabilities.cover(offload),
            Egress::Xdp(_) | Egress::Elsewhere(_) | Egress::Unplugged | Egress::Removed => false,
        }
    }

    /// Hands over a frame that has been steered to a queue on this poller.
    #[inline(never)]
    pub(crate) fn deliver(&mut self, queue: usize, frame: &Frame<'_>, now: Instant) {
        let tally = &mut self.tally;
        match &mut self.egress {
            Egress::Guest(receiver) => match receiver.locate(queue, tally) {
                Some(position) => receiver.receive(position, frame, now, tally),
                None => tally.rx_dropped_offline += 1,
            },
            Egress::Tap(tap) => tap.send(frame, tally),
            Egress::Xdp(sockets) => sockets.send(frame, tally),
            Egress::Elsewhere(_) | Egress::Unplugged | Egress::Removed => {
                tally.rx_dropped_offline += 1
            }
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, now: Instant) -> Need {
        let need = match &mut self.egress {
            Egress::Guest(receiver) => receiver.settle(now, &mut self.tally),
            Egress::Xdp(sockets) => {
                Need { buffers: false, time: sockets.flush(now, &self.info.status) }
            }
            Egress::Tap(tap) => {
                tap.flush(&mut self.tally);
                Need::default()
            }
            Egress::Elsewhere(_) | Egress::Unplugged | Egress::Removed => Need::default(),
        };
        self.tally.flush(&self.info.counters);
        need
    }

    #[inline(always)]
    pub(crate) fn receiver(&mut self) -> Option<(&mut Receiver, &mut Tally)> {
        match &mut self.egress {
            Egress::Guest(receiver) => Some((receiver, &mut self.tally)),
            _ => None,
        }
    }
}
