//! Sends and receives rule frames on one interface.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use gangway_reassembly::rule_frame::{Bytes, ETHER_TYPE};
use libc::{sockaddr_ll, socklen_t};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketType, netdevice, socket};

pub struct Link {
    socket: OwnedFd,
    pub address: [u8; 6],
}

impl Link {
    pub fn open(interface: &str) -> anyhow::Result<Self> {
        let socket = match socket(AddressFamily::PACKET, SocketType::RAW, None) {
            Err(Errno::PERM) => bail!("this takes root, or CAP_NET_RAW"),
            other => other.context("cannot open a packet socket")?,
        };
        let index =
            netdevice::name_to_index(&socket, interface).ok().context("no such interface")?;
        let mut name = sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: ETHER_TYPE.to_be(),
            sll_ifindex: index as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&name) as socklen_t);
        // SAFETY: both calls touch at most `len` bytes of `name`.
        let failed = unsafe {
            libc::bind(fd, (&raw const name).cast(), len) < 0
                || libc::getsockname(fd, (&raw mut name).cast(), &raw mut len) < 0
        };
        if failed {
            return Err(io::Error::last_os_error()).context("cannot bind a packet socket");
        }
        if name.sll_hatype != libc::ARPHRD_ETHER {
            bail!("not an Ethernet interface");
        }
        let [address @ .., _, _] = name.sll_addr;
        Ok(Self { socket, address })
    }

    pub fn send(&self, frame: &Bytes) -> io::Result<()> {
        rustix::io::write(&self.socket, frame)?;
        Ok(())
    }

    /// Waits for the first frame that `parse` makes something of.
    pub fn receive<T>(
        &self,
        patience: Duration,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let (start, mut frame) = (Instant::now(), [0; size_of::<Bytes>()]);
        set_socket_timeout(&self.socket, Timeout::Recv, Some(patience))?;
        while start.elapsed() < patience {
            match rustix::io::read(&self.socket, &mut frame).map(|len| parse(&frame[..len])) {
                Ok(Some(parsed)) => return Ok(Some(parsed)),
                Ok(None) | Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }
}
