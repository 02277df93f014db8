//! What one of a port's sending queues keeps from turn to turn.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use gangway_packet::Offload;
use gangway_poll::{Cost, Gate, TaskId};
use gangway_reassembly::{Cutter, FrameSource};
use gangway_switch::Route;

use crate::forward::{Forwarder, Ticket};
use crate::frame::Frame;
use crate::options::PortInfo;

pub(crate) struct Sender {
    pub(super) forwarder: TaskId<Forwarder>,
    pub(crate) port: Arc<PortInfo>,
    /// A crowded parcel that has to leave before this queue goes on.
    pub(super) ticket: Option<Ticket>,
    pub(super) gate: Gate,
    /// What the gate has charged for the next frame.
    pub(super) prepaid: Option<Cost>,
    pub(super) leftover: Option<Box<Leftover>>,
    pub(super) has_spoofed: bool,
}

impl Sender {
    pub(crate) fn new(forwarder: TaskId<Forwarder>, port: Arc<PortInfo>) -> Self {
        let gate = Gate::new(Arc::clone(&port.tx_limits));
        Self {
            forwarder,
            port,
            ticket: None,
            gate,
            prepaid: None,
            leftover: None,
            has_spoofed: false,
        }
    }

    /// Whether the rate limit lets the next frame pass. Give its length, if that is known.
    #[inline]
    pub(crate) fn may_send(&mut self, len: Option<usize>, now: Instant) -> bool {
        if self.prepaid.is_none() {
            let cost = len.map(|len| Cost { count: 1, size: 8 * len as u64 }).unwrap_or_default();
            self.prepaid = self.gate.admit(cost, now).then_some(cost);
            self.port.counters.throttled_nanos.add(self.gate.take_wait());
        }
        self.prepaid.is_some()
    }
}

/// A copy of a frame that is more work than one turn may do: it has many ports to go to, or many
/// segments to be cut into.
pub(super) struct Leftover {
    /// A port that moves to another switch meanwhile leaves this behind.
    pub(super) switch: usize,
    /// How far the present piece has come.
    pub(super) route: Route,
    bytes: Vec<u8>,
    piece: Range<usize>,
    offload: Offload,
    /// With the route that each further piece starts on.
    cutter: Option<(Cutter, Route)>,
}

impl Leftover {
    pub(super) fn whole(frame: &Frame<'_>, switch: usize, route: Route) -> Box<Self> {
        let mut bytes = vec![0; frame.len];
        frame.copy_out(&mut bytes);
        Box::new(Self {
            switch,
            route,
            bytes,
            piece: 0..frame.len,
            offload: frame.offload,
            cutter: None,
        })
    }

    /// Its pieces are the frame's segments, unless it cannot be cut up.
    pub(super) fn in_segments(frame: &Frame<'_>, switch: usize, route: Route) -> Box<Self> {
        let mut left = Self::whole(frame, switch, route);
        if let Some(gso) = frame.offload.gso
            && let Ok(cutter) = Cutter::new(&left.bytes, frame.offload.checksum, gso)
        {
            (left.cutter, left.offload) = (Some((cutter, route)), Offload::default());
            left.advance();
        }
        left
    }

    pub(super) fn piece(&mut self) -> (Frame<'_>, &mut Route) {
        (Frame::private(self.offload, &self.bytes[self.piece.clone()]), &mut self.route)
    }

    /// Returns whether there is a further piece.
    pub(super) fn advance(&mut self) -> bool {
        let Some((cutter, route)) = &mut self.cutter else { return false };
        let Some(piece) = cutter.next(&mut self.bytes) else { return false };
        (self.piece, self.route) = (piece, *route);
        true
    }
}
