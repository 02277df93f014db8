//! A switch's way out to one guest or uplink.

use std::sync::Arc;
use std::time::Instant;

use gangway_reassembly::FrameSource;

use crate::frame::Frame;
use crate::receive::{Need, Receiver};
use crate::tap::Tap;
use crate::{NetCounters, Tally};

pub(crate) struct Port {
    /// Set for an uplink, whose `receiver` stays empty.
    tap: Option<Tap>,
    pub(crate) receiver: Receiver,
    pub(crate) tally: Tally,
    pub(crate) counters: Arc<NetCounters>,
    /// The port is on the switch's list of those to settle.
    pub(crate) listed: bool,
}

impl Port {
    pub(crate) fn new(tap: Option<Tap>, counters: Arc<NetCounters>) -> Self {
        Self {
            tap,
            receiver: Receiver::default(),
            tally: Tally::default(),
            counters,
            listed: false,
        }
    }

    #[inline]
    pub(crate) fn send(&mut self, frame: &Frame<'_>, now: Instant) {
        let Some(tap) = &mut self.tap else {
            return self.receiver.receive(frame, now, &mut self.tally);
        };
        match tap.send(frame).map_err(|error| error.raw_os_error()) {
            Ok(()) => {
                self.tally.rx_frames += 1;
                self.tally.rx_bytes += frame.total_len() as u64;
            }
            Err(Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM)) => {
                self.tally.rx_dropped_full += 1
            }
            Err(Some(libc::EIO | libc::EBADFD)) => self.tally.rx_dropped_offline += 1,
            Err(_) => self.tally.rx_dropped_unfit += 1,
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, now: Instant) -> Need {
        let need = self.receiver.settle(now, &mut self.tally);
        self.tally.flush(&self.counters);
        need
    }
}
