//! TCP and UDP over IPv4, by smoltcp. None of its types shows, so that its releases are no break of ours.

mod wire;

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::iface::{
    Config, Interface, PollIngressSingleResult, PollResult, SocketHandle, SocketSet,
};
use smoltcp::socket::{tcp, udp};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};
use wire::Wire;

use super::{BATCH, Link};
use crate::{Error, Result};

/// For each socket and direction.
const BUFFER_LEN: usize = 256 << 10;
const BUFFERED_DATAGRAMS: usize = 256;
const IP_AND_UDP_HEADERS_LEN: usize = 28;
const FIRST_EPHEMERAL_PORT: u16 = 49152;
/// A peer that answers no probe for this long is gone.
const TCP_TIMEOUT: Duration = Duration::from_secs(120);
const TCP_KEEP_ALIVE: Duration = Duration::from_secs(30);

/// Who a [`Stack`] is on its network.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub mac: [u8; 6],
    pub address: Ipv4Addr,
    pub prefix_len: u8,
    pub gateway: Option<Ipv4Addr>,
}

/// A UDP socket of the [`Stack`] that made it, and of no other.
pub struct Udp(SocketHandle);

/// One TCP connection, likewise. It lives until it is passed to [`Stack::close`].
pub struct Tcp(SocketHandle);

/// Sockets on a link. Nothing moves except in [`poll`](Self::poll), and no call waits: one that
/// would have to fails with [`ErrorKind::WouldBlock`].
pub struct Stack<L> {
    wire: Wire<L>,
    interface: Interface,
    sockets: SocketSet<'static>,
    closing: Vec<SocketHandle>,
    last_port: u16,
    start: std::time::Instant,
}

impl<L: Link> Stack<L> {
    pub fn new(link: L, host: Host) -> Result<Self> {
        let is_unicast =
            |it: Ipv4Addr| !(it.is_multicast() || it.is_broadcast() || it.is_unspecified());
        let are_unicast = is_unicast(host.address) && host.gateway.is_none_or(is_unicast);
        if host.mac[0] & 1 != 0 || !are_unicast || host.prefix_len > 32 {
            return Err(Error::Invalid("a host needs unicast addresses, and a prefix of up to 32"));
        }
        let seed = ring::rand::generate(&ring::rand::SystemRandom::new());
        let seed: [u8; 10] =
            seed.map_err(|_| Error::Invalid("this system has no random numbers"))?.expose();
        let [low, high, rest @ ..] = seed;
        let (mut wire, mut config) =
            (Wire::new(link), Config::new(EthernetAddress(host.mac).into()));
        config.random_seed = u64::from_ne_bytes(rest);
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        // Each of these lists has room for one.
        interface.update_ip_addrs(|list| {
            _ = list.push(IpCidr::new(host.address.into(), host.prefix_len))
        });
        if let Some(gateway) = host.gateway {
            let _ = interface.routes_mut().add_default_ipv4_route(gateway);
        }
        Ok(Self {
            wire,
            interface,
            sockets: SocketSet::new(Vec::new()),
            closing: Vec::new(),
            last_port: u16::from_ne_bytes([low, high]),
            start: std::time::Instant::now(),
        })
    }

    /// As for a change of keys.
    pub fn link(&mut self) -> &mut L {
        &mut self.wire.sender.link
    }

    /// Likewise, for a link that must be taken apart, as a [`CryptoThread`](crate::CryptoThread) must.
    pub fn map_link(mut self, change: impl FnOnce(L) -> Result<L>) -> Result<Self> {
        self.wire.sender.link = change(self.wire.sender.link)?;
        Ok(self)
    }

    /// Sends what waits, and takes in a batch of what has arrived. It can go on after an error.
    pub fn poll(&mut self) -> Result<()> {
        let Self { wire, interface, sockets, closing, .. } = self;
        let now = Instant::from_micros(self.start.elapsed().as_micros() as i64);
        interface.poll_maintenance(now);
        (0..BATCH).all(|_| interface.poll_egress(now, wire, sockets) != PollResult::None);
        (0..BATCH).all(|_| {
            interface.poll_ingress_single(now, wire, sockets) != PollIngressSingleResult::None
        });
        closing.retain(|&handle| {
            let is_over = sockets.get::<tcp::Socket>(handle).state() == tcp::State::Closed;
            is_over.then(|| sockets.remove(handle)).is_none()
        });
        wire.sender.link.flush()?;
        wire.sender.error.take().map_or(Ok(()), Err)
    }

    pub fn bind(&mut self, port: u16) -> io::Result<Udp> {
        let buffer = || {
            udp::PacketBuffer::new(
                vec![udp::PacketMetadata::EMPTY; BUFFERED_DATAGRAMS],
                vec![0; BUFFER_LEN],
            )
        };
        let mut socket = udp::Socket::new(buffer(), buffer());
        socket.bind(port).map_err(invalid)?;
        Ok(Udp(self.sockets.add(socket)))
    }

    /// There are no fragments, so a datagram must fit the link's MTU.
    pub fn send_to(&mut self, socket: &Udp, datagram: &[u8], peer: SocketAddrV4) -> io::Result<()> {
        if IP_AND_UDP_HEADERS_LEN + datagram.len() > self.link().mtu() {
            return Err(invalid("the datagram does not fit the MTU"));
        }
        match self.sockets.get_mut::<udp::Socket>(socket.0).send_slice(datagram, peer) {
            Err(udp::SendError::BufferFull) => Err(ErrorKind::WouldBlock.into()),
            outcome => outcome.map_err(invalid),
        }
    }

    /// The datagram is in private memory, and stays until the next call.
    pub fn receive_from(&mut self, socket: &Udp) -> io::Result<(&[u8], SocketAddrV4)> {
        let received = self.sockets.get_mut::<udp::Socket>(socket.0).recv();
        let (datagram, udp::UdpMetadata { endpoint, .. }) =
            received.map_err(|_| ErrorKind::WouldBlock)?;
        let IpAddress::Ipv4(address) = endpoint.addr;
        Ok((datagram, SocketAddrV4::new(address, endpoint.port)))
    }

    /// Takes the next connection to `port`. Call it once for each that may be open at a time.
    pub fn listen(&mut self, port: u16) -> io::Result<Tcp> {
        let mut socket = tcp_socket();
        socket.listen(port).map_err(invalid)?;
        Ok(Tcp(self.sockets.add(socket)))
    }

    pub fn connect(&mut self, peer: SocketAddrV4) -> io::Result<Tcp> {
        let mut socket = tcp_socket();
        self.last_port = self.last_port.wrapping_add(1) | FIRST_EPHEMERAL_PORT;
        socket.connect(self.interface.context(), peer, self.last_port).map_err(invalid)?;
        Ok(Tcp(self.sockets.add(socket)))
    }

    /// Returns 0 once the peer has closed its side.
    pub fn read(&mut self, connection: &Tcp, bytes: &mut [u8]) -> io::Result<usize> {
        let socket = self.sockets.get_mut::<tcp::Socket>(connection.0);
        match socket.recv_slice(bytes) {
            Err(tcp::RecvError::Finished) => Ok(0),
            outcome => progress(outcome.ok(), socket),
        }
    }

    pub fn write(&mut self, connection: &Tcp, bytes: &[u8]) -> io::Result<usize> {
        let socket = self.sockets.get_mut::<tcp::Socket>(connection.0);
        progress(socket.send_slice(bytes).ok(), socket)
    }

    /// What has been written is still sent, in later polls.
    pub fn close(&mut self, connection: Tcp) {
        self.sockets.get_mut::<tcp::Socket>(connection.0).close();
        self.closing.push(connection.0);
    }
}

fn tcp_socket() -> tcp::Socket<'static> {
    let buffer = || tcp::SocketBuffer::new(vec![0; BUFFER_LEN]);
    let mut socket = tcp::Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    socket.set_congestion_control(tcp::CongestionControl::Reno);
    socket.set_timeout(Some(TCP_TIMEOUT));
    socket.set_keep_alive(Some(TCP_KEEP_ALIVE));
    socket
}

fn progress(moved: Option<usize>, socket: &tcp::Socket<'_>) -> io::Result<usize> {
    match moved {
        Some(len @ 1..) => Ok(len),
        _ if socket.is_open() => Err(ErrorKind::WouldBlock.into()),
        _ => Err(ErrorKind::ConnectionReset.into()),
    }
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, cause.to_string())
}
