//! Takes a NIC over, through AF_XDP.

use std::io;
use std::os::fd::OwnedFd;

use gangway_packet::ethernet;
use gangway_session::while_busy;
use rustix::io::Errno;
use xdp::nic::NicIndex;

use super::bpf::Redirect;
use super::interface::{Interface, InterfaceError, make_promiscuous};
use super::xdp_socket::{MAX_FRAME_LEN, Socket};
use crate::location::Location;

/// An Ethernet header with two tags.
const LINK_OVERHEAD: usize = ethernet::HEADER_LEN + 8;

#[derive(Debug, thiserror::Error)]
#[error("cannot use AF_XDP on {name}: {cause}")]
pub struct XdpError {
    name: String,
    cause: Cause,
}

impl XdpError {
    /// Another process has the NIC, and may be on its way out.
    pub fn is_busy(&self) -> bool {
        matches!(self.cause, Cause::Busy)
    }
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
pub(crate) struct Nic {
    _redirect: Redirect,
    _promiscuity: OwnedFd,
}

impl Nic {
    /// Returns a socket for each receive queue, and at least one.
    pub(crate) fn open(at: &Location) -> Result<(Self, Vec<Socket>), XdpError> {
        let outcome = at.visit(|_| Self::take_over(&at.name));
        let outcome = outcome.unwrap_or_else(|error| Err(Cause::Io(error)));
        outcome.map_err(|cause| XdpError { name: at.to_string(), cause })
    }

    fn take_over(name: &str) -> Result<(Self, Vec<Socket>), Cause> {
        let interface = Interface::new(name)?;
        let (index, mtu) = (interface.index().ok_or(Cause::Missing)?, interface.mtu()?);
        if mtu + LINK_OVERHEAD > MAX_FRAME_LEN {
            return Err(Cause::LargeMtu(mtu));
        }
        // For a driver that knows no channels, the crate counts the queues in sysfs.
        let in_sysfs = |_| NicIndex::new(index).queue_counts().map(|queues| queues.rx_count());
        let queues = interface.receive_queues().or_else(in_sysfs).unwrap_or(1).max(1);
        let redirect =
            Redirect::attach(index, queues).map_err(|error| {
                match Errno::from_io_error(&error) {
                    Some(Errno::RANGE) => Cause::LargeMtu(mtu),
                    _ => error.into(),
                }
            })?;
        // The kernel frees a dead process's queues one by one. To start again would set the NIC up anew.
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
        let open = |queue| {
            let bind = || Socket::bind(index, queue, mtu + LINK_OVERHEAD);
            let socket = while_busy(bind, is_busy)?;
            redirect.route(queue, &socket.file()).map(|()| socket)
        };
        let sockets = (0..queues).map(open).collect::<io::Result<_>>()?;
        Ok((Self { _redirect: redirect, _promiscuity: make_promiscuous(index)? }, sockets))
    }
}
