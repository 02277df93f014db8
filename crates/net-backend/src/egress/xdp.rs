//! Sends frames through a NIC.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gangway_packet::Capabilities;
use gangway_session::DeviceStatus;
use rustix::io::Errno;

use super::finish::Finisher;
use crate::counters::Tally;
use crate::frame::Frame;
use crate::sys::Socket;

/// How soon to look again at a NIC that has sent nothing of what it was given.
const STALL_PAUSE: Duration = Duration::from_millis(1);

/// A NIC's sockets on one poller. All receive, and the first sends.
#[derive(Default)]
pub(crate) struct XdpSockets {
    /// A socket is missing while its reader has it. No frame goes back out where it came in.
    pub(crate) sockets: Vec<Option<Box<Socket>>>,
    finisher: Finisher,
    /// The last kick failed, so frames would only pile up.
    offline: bool,
}

impl XdpSockets {
    pub(crate) fn add(&mut self, socket: Socket) {
        self.sockets.push(Some(Box::new(socket)));
    }

    pub(crate) fn send(&mut self, frame: &Frame<'_>, tally: &mut Tally) {
        let Some(Some(socket)) = self.sockets.first_mut() else { return };
        self.offline = self.offline && socket.kick().is_err();
        if self.offline {
            return tally.rx_dropped_offline += 1;
        }
        let mut send = |frame: &Frame<'_>, tally: &mut Tally| {
            if frame.len > socket.max_frame_len {
                tally.rx_dropped_unfit += 1;
            } else if socket.queue(frame) || socket.kick().is_ok() && socket.queue(frame) {
                tally.count_delivery(frame.len);
            } else {
                tally.rx_dropped_full += 1;
            }
        };
        if Capabilities::default().cover(&frame.offload) {
            send(frame, tally);
        } else {
            self.finisher.finish(frame, tally, send);
        }
    }

    /// Sends what is queued. Returns when to do so again, if not all of it has left.
    pub(crate) fn flush(&mut self, now: Instant, status: &DeviceStatus) -> Option<Instant> {
        let socket = self.sockets.first_mut()?.as_mut().filter(|socket| socket.is_sending())?;
        let outcome = socket.kick();
        self.offline = outcome.is_err();
        if outcome == Err(Errno::NXIO) && status.connected.swap(false, Relaxed) {
            status.warn("the interface is gone");
        }
        let returned = outcome.ok().filter(|_| socket.is_sending())?;
        Some(if returned > 0 { now } else { now + STALL_PAUSE })
    }
}
