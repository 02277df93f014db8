//! Requests to the kernel about a network interface.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::{io, mem};

use libc::{c_int, c_short, ifreq};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

const ETHTOOL_GCHANNELS: u32 = 0x3c;
/// Of linux/sockios.h and linux/if_bridge.h.
pub const SIOCBRADDIF: libc::Ioctl = 0x89a2;
pub const SIOCDEVPRIVATE: libc::Ioctl = 0x89f0;
const BRCTL_GET_PORT_LIST: usize = 7;
const MAX_BRIDGE_PORTS: usize = 1024;

/// `struct ethtool_channels` of linux/ethtool.h.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    _maxima: [u32; 4],
    receive: u32,
    _transmit: u32,
    _other: u32,
    combined: u32,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InterfaceError {
    #[error("{0}")]
    BadName(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn check_interface_name(name: &str) -> Result<(), &'static str> {
    // The kernel would fill a '%d' in with a number of its choice.
    let forbidden = |letter: char| "/:%\0".contains(letter) || letter.is_whitespace();
    let is_valid = (1..libc::IFNAMSIZ).contains(&name.len()) && !name.contains(forbidden);
    is_valid.then_some(()).ok_or("its name must be 1 to 15 bytes, with no '/', ':', '%' or spaces")
}

/// An interface by its name. It need not exist.
pub(super) struct Interface<'a> {
    name: &'a str,
    control: Arc<OwnedFd>,
}

impl<'a> Interface<'a> {
    pub(super) fn new(name: &'a str) -> Result<Self, InterfaceError> {
        check_interface_name(name).map_err(InterfaceError::BadName)?;
        Ok(Self { name, control: open_socket(AddressFamily::UNIX)?.into() })
    }

    /// `control` is any socket of the interface's namespace.
    pub(super) fn through(control: Arc<OwnedFd>, name: &'a str) -> Self {
        Self { name, control }
    }

    pub(super) fn index(&self) -> Option<u32> {
        netdevice::name_to_index(&self.control, self.name).ok()
    }

    pub(super) fn mtu(&self) -> io::Result<usize> {
        let answer = self.ask(&self.control, libc::SIOCGIFMTU as _, 0)?;
        // SAFETY: the whole union is initialized, and any bits are a number.
        Ok(unsafe { answer.ifr_ifru.ifru_mtu } as usize)
    }

    /// A NIC's receive queues. Most drivers pair each with a transmit queue, and call that combined.
    pub(super) fn receive_queues(&self) -> io::Result<u32> {
        let mut channels = Channels { command: ETHTOOL_GCHANNELS, ..Channels::default() };
        let mut argument = self.argument();
        argument.ifr_ifru.ifru_data = (&raw mut channels).cast();
        // SAFETY: the kernel reads one `ifreq`, and this command touches one `Channels` through it.
        check(unsafe {
            libc::ioctl(self.control.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut argument)
        })?;
        Ok(channels.receive + channels.combined)
    }

    pub(super) fn flags(&self) -> io::Result<c_int> {
        let answer = self.ask(&self.control, libc::SIOCGIFFLAGS as _, 0)?;
        // SAFETY: the whole union is initialized, and any bits are a number.
        Ok(c_int::from(unsafe { answer.ifr_ifru.ifru_flags }))
    }

    pub(super) fn bring_up(&self) -> io::Result<()> {
        self.ask(&self.control, libc::SIOCSIFFLAGS as _, self.flags()? | libc::IFF_UP).map(drop)
    }

    /// Makes the interface with that index a port of this bridge.
    pub(super) fn add_port(&self, index: u32) -> io::Result<()> {
        let mut argument = self.argument();
        argument.ifr_ifru.ifru_ifindex = index as c_int;
        // SAFETY: the kernel reads one `ifreq`.
        check(unsafe { libc::ioctl(self.control.as_raw_fd(), SIOCBRADDIF, &raw mut argument) })
    }

    /// Call it only for a bridge, since each driver gives this request a meaning of its own.
    pub(super) fn has_port(&self, index: u32) -> io::Result<bool> {
        let mut ports = [0_u32; MAX_BRIDGE_PORTS];
        let mut command = [BRCTL_GET_PORT_LIST, ports.as_mut_ptr() as usize, ports.len(), 0];
        let mut argument = self.argument();
        argument.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
        // SAFETY: a bridge reads one `ifreq` and four words, and writes as many numbers as those allow.
        check(unsafe { libc::ioctl(self.control.as_raw_fd(), SIOCDEVPRIVATE, &raw mut argument) })?;
        Ok(ports.contains(&index))
    }

    /// Whether `queue` is one of this macvtap's. Names and indexes repeat in other namespaces.
    pub(super) fn owns(&self, queue: &impl AsRawFd) -> io::Result<bool> {
        let identify = |answer: ifreq| {
            // SAFETY: the whole union is initialized, and any bits are an address.
            (answer.ifr_name, unsafe { answer.ifr_ifru.ifru_hwaddr.sa_data })
        };
        let request = libc::SIOCGIFHWADDR as _;
        Ok(identify(self.ask(queue, request, 0)?)
            == identify(self.ask(&self.control, request, 0)?))
    }

    /// Makes `tun` a queue of this TAP.
    pub(super) fn attach_queue(&self, tun: &impl AsRawFd, flags: c_int) -> io::Result<()> {
        self.ask(tun, libc::TUNSETIFF, flags).map(drop)
    }

    /// The kernel then steers no frames to `tun`, but still takes frames from it.
    pub(super) fn detach_queue(&self, tun: &impl AsRawFd) -> io::Result<()> {
        self.ask(tun, libc::TUNSETQUEUE, libc::IFF_DETACH_QUEUE).map(drop)
    }

    fn ask(&self, fd: &impl AsRawFd, request: libc::Ioctl, flags: c_int) -> io::Result<ifreq> {
        let mut argument = self.argument();
        argument.ifr_ifru.ifru_flags = flags as c_short;
        // SAFETY: the requests that this file passes here touch one `ifreq`, and nothing else.
        check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut argument) })?;
        Ok(argument)
    }

    fn argument(&self) -> ifreq {
        // SAFETY: all zeroes is a valid `ifreq`.
        let mut argument: ifreq = unsafe { mem::zeroed() };
        for (slot, byte) in argument.ifr_name.iter_mut().zip(self.name.bytes()) {
            *slot = byte as libc::c_char;
        }
        argument
    }
}

/// Has a NIC take frames for any address, for as long as the result is open.
pub(super) fn make_promiscuous(index: u32) -> io::Result<OwnedFd> {
    // With no protocol, the socket itself gets no frames.
    let socket = open_socket(AddressFamily::PACKET)?;
    let request = libc::packet_mreq {
        mr_ifindex: index as c_int,
        mr_type: libc::PACKET_MR_PROMISC as _,
        mr_alen: 0,
        mr_address: [0; 8],
    };
    let (value, len) = ((&raw const request).cast(), size_of_val(&request) as _);
    // SAFETY: the kernel reads `len` bytes at `value`.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_PACKET,
            libc::PACKET_ADD_MEMBERSHIP,
            value,
            len,
        )
    })?;
    Ok(socket)
}

pub(super) fn open_socket(family: AddressFamily) -> io::Result<OwnedFd> {
    Ok(socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

pub(super) fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
