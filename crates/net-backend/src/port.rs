//! A port: what all pollers know of it, and each one's way out to it.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gangway_poll::Throttle;
use gangway_reassembly::FrameSource;
use gangway_session::DeviceStatus;
use gangway_switch::Addresses;
use gangway_vring::Queue;

use crate::frame::Frame;
use crate::guest::{Receiver, Target};
use crate::lane::{Lanes, Note};
use crate::uplink::{TapWriter, XdpSockets};
use crate::{MacAddress, NetCounters, Observer, Tally};

/// Per second.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub bits: Option<NonZeroU64>,
    /// A large frame counts as the segments that it stands for.
    pub frames: Option<NonZeroU64>,
}

#[derive(Clone)]
pub struct PortOptions {
    pub switch: String,
    /// Makes it an access port, whose frames have no tags and belong to this VLAN.
    pub vlan: Option<u16>,
    /// The only address that the port may send from, and that no other port may.
    pub mac: Option<MacAddress>,
    /// Without `mac`: how many addresses it may learn, and how long they last when silent.
    pub max_macs: usize,
    pub mac_age: Duration,
    pub tx: Rates,
    pub rx: Rates,
}

impl PortOptions {
    pub(crate) fn for_switch(&self, number: usize) -> gangway_switch::Port {
        let learned = Addresses::Learned { most: self.max_macs, age: self.mac_age };
        let addresses = self.mac.map_or(learned, Addresses::Fixed);
        gangway_switch::Port { number, vlan: self.vlan, addresses }
    }
}

pub(crate) struct PortInfo {
    /// The numbers of ports and switches are reused once they are gone.
    pub(crate) number: usize,
    pub(crate) switch: usize,
    pub(crate) in_switch: gangway_switch::Port,
    pub(crate) options: PortOptions,
    pub(crate) tx_limits: Throttle,
    pub(crate) rx_limits: Throttle,
    pub(crate) status: Arc<DeviceStatus>,
    pub(crate) counters: Arc<NetCounters>,
}

pub(crate) enum Egress {
    Guest(Receiver),
    Tap(TapWriter),
    Xdp(XdpSockets),
    /// The uplink has no queue on this poller, but has one on that of this shard.
    Elsewhere(usize),
    Removed,
}

/// What a port needs of its shard next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    /// Another look, once the guest has posted buffers.
    pub(crate) buffers: bool,
    /// Another look at this time.
    pub(crate) time: Option<Instant>,
}

impl Need {
    #[inline]
    pub(crate) fn add_time(&mut self, time: Option<Instant>) {
        if let Some(time) = time {
            self.time = Some(self.time.map_or(time, |earlier| earlier.min(time)));
        }
    }
}

pub(crate) struct Port {
    pub(crate) info: Arc<PortInfo>,
    pub(crate) egress: Egress,
    pub(crate) tally: Tally,
    /// The port is on the shard's list of those to settle.
    pub(crate) listed: bool,
    pub(crate) observers: Vec<(u64, Observer)>,
}

impl Port {
    pub(crate) fn new(info: Arc<PortInfo>, egress: Egress) -> Self {
        Self { info, egress, tally: Tally::default(), listed: false, observers: Vec::new() }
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
    pub(crate) fn send(&mut self, frame: &Frame<'_>, now: Instant, lanes: &mut Lanes) {
        let limits = &self.info.rx_limits;
        if limits.is_on() {
            if limits.closed_until(now).is_some() {
                return self.tally.rx_dropped_rate += 1;
            }
            frame.charge(limits, now);
        }
        if self.is_observed() {
            self.show(frame);
        }
        let (shard, queue) = match &mut self.egress {
            Egress::Guest(receiver) => match receiver.steer(frame, &mut self.tally) {
                Some(Target::Here { position }) => {
                    return receiver.receive(position, frame, now, &mut self.tally);
                }
                Some(Target::Elsewhere { shard, pair }) => (shard, pair),
                None => return self.tally.rx_dropped_offline += 1,
            },
            Egress::Elsewhere(shard) => (*shard, 0),
            Egress::Tap(_) | Egress::Xdp(_) | Egress::Removed => {
                return self.deliver(0, frame, now);
            }
        };
        let note = Note::Frame { port: self.info.number, queue, offload: frame.offload };
        self.tally.rx_dropped_busy += u64::from(!lanes.send(shard, note, frame));
    }

    /// The guest's ring that would get any frame with no offloads as it is, and at once.
    #[inline(always)]
    pub(crate) fn open_ring(&mut self) -> Option<&mut Queue> {
        let is_plain = !self.info.rx_limits.is_on() && !self.is_observed();
        match &mut self.egress {
            Egress::Guest(receiver) if is_plain => receiver.open_ring(),
            _ => None,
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
            Egress::Elsewhere(_) | Egress::Removed => tally.rx_dropped_offline += 1,
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, now: Instant) -> Need {
        let need = match &mut self.egress {
            Egress::Guest(receiver) => receiver.settle(now, &mut self.tally),
            Egress::Xdp(sockets) => {
                Need { buffers: false, time: sockets.flush(now, &self.info.status) }
            }
            Egress::Tap(_) | Egress::Elsewhere(_) | Egress::Removed => Need::default(),
        };
        self.tally.flush(&self.info.counters);
        need
    }

    pub(crate) fn receiver(&mut self) -> Option<(&mut Receiver, &mut Tally)> {
        match &mut self.egress {
            Egress::Guest(receiver) => Some((receiver, &mut self.tally)),
            _ => None,
        }
    }
}
