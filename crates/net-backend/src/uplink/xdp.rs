//! A NIC as an uplink, through AF_XDP.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gangway_packet::Capabilities;
use gangway_session::{DeviceStatus, while_busy};
use rustix::io::Errno;
use xdp::nic::NicIndex;

use super::bpf::Redirect;
use super::interface::{Interface, InterfaceError, make_promiscuous};
use super::reader::{BATCH, Wire};
use super::xdp_socket::{MAX_FRAME_LEN, Socket};
use crate::Tally;
use crate::finish::Finisher;
use crate::frame::{ETHERNET_HEADER_LEN, Frame, Tail};
use crate::ingress::Ingress;
use crate::port::Egress;

/// An Ethernet header with two tags.
const LINK_OVERHEAD: usize = ETHERNET_HEADER_LEN + 8;
/// How soon to look again at a NIC that has sent nothing of what it was given.
const STALL_PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug, thiserror::Error)]
#[error("cannot use AF_XDP on {name}: {cause}")]
pub struct XdpError {
    name: String,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("there is no such interface")]
    Missing,
    #[error("its MTU of {0} is too large for XDP: lower it, or use a TAP in a bridge")]
    LargeMtu(usize),
    #[error(
        "that takes CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF, which the daemon keeps only if it starts with such an uplink"
    )]
    Forbidden,
    #[error("it has an XDP program or an AF_XDP socket already")]
    Busy,
    #[error("cannot lock the memory for its frames: raise RLIMIT_MEMLOCK, or grant CAP_IPC_LOCK")]
    NoMemory,
    #[error(transparent)]
    Interface(#[from] InterfaceError),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS) => Self::Forbidden,
            Some(Errno::BUSY | Errno::EXIST) => Self::Busy,
            Some(Errno::NOBUFS) => Self::NoMemory,
            _ => Self::Io(error),
        }
    }
}

/// Our hold on a NIC. The host has it back, unchanged, when this is dropped.
pub(super) struct Nic {
    _redirect: Redirect,
    _promiscuity: OwnedFd,
}

impl Nic {
    /// Returns a socket for each receive queue, and at least one.
    pub(super) fn open(name: &str) -> Result<(Self, Vec<Socket>), XdpError> {
        Self::take_over(name).map_err(|cause| XdpError { name: name.to_owned(), cause })
    }

    fn take_over(name: &str) -> Result<(Self, Vec<Socket>), Cause> {
        let interface = Interface::new(name)?;
        let (index, mtu) = (interface.index().ok_or(Cause::Missing)?, interface.mtu()?);
        if mtu + LINK_OVERHEAD > MAX_FRAME_LEN {
            return Err(Cause::LargeMtu(mtu));
        }
        // A driver that cannot tell has one queue.
        let queues =
            NicIndex::new(index).queue_counts().map_or(1, |queues| queues.rx_count().max(1));
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
        let redirect =
            while_busy(|| Redirect::attach(index, queues), is_busy).map_err(|error| {
                match Errno::from_io_error(&error) {
                    Some(Errno::RANGE) => Cause::LargeMtu(mtu),
                    _ => error.into(),
                }
            })?;
        let open = |queue| {
            let bind = || Socket::bind(index, queue, mtu + LINK_OVERHEAD);
            let socket = while_busy(bind, is_busy)?;
            redirect.route(queue, &socket.file()).map(|()| socket)
        };
        let sockets = (0..queues).map(open).collect::<io::Result<_>>()?;
        Ok((Self { _redirect: redirect, _promiscuity: make_promiscuous(index)? }, sockets))
    }
}

/// A NIC's sockets on one poller. All receive, and the first sends.
#[derive(Default)]
pub(crate) struct XdpSockets {
    /// A socket is missing while its reader has it. No frame goes back out where it came in.
    sockets: Vec<Option<Box<Socket>>>,
    finisher: Finisher,
    /// The last kick failed, so frames would only pile up.
    offline: bool,
}

impl XdpSockets {
    pub(super) fn add(&mut self, socket: Socket) {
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

/// Names a socket among those of its poller.
pub(super) struct XdpReader {
    pub(super) port: usize,
    pub(super) position: usize,
}

impl XdpReader {
    fn slot<'a>(&self, ingress: &'a mut Ingress<'_>) -> &'a mut Option<Box<Socket>> {
        match &mut ingress.shard.ports[self.port].egress {
            Egress::Xdp(group) => &mut group.sockets[self.position],
            _ => unreachable!("a reader runs on the poller that has its socket"),
        }
    }
}

impl Wire for XdpReader {
    fn read(&mut self, ingress: &mut Ingress<'_>, _: &DeviceStatus) -> bool {
        let Some(mut socket) = self.slot(ingress).take() else { return false };
        let more =
            socket.receive(BATCH, |bytes| ingress.take(Frame::plain(bytes, Tail::None).as_ref()));
        *self.slot(ingress) = Some(socket);
        more
    }
}
