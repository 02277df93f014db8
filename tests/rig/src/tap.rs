//! A TAP on which frames can be queued ahead of its reader.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use libc::c_int;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::bind;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::Network;
use crate::nic::{HEADER_LEN, Header};

pub const NAME: &str = "tap0";
/// The frames that it has room for. Some kernels allow little more.
pub const QUEUE_LEN: usize = 32_000;
/// A packet socket's header lacks the count of buffers.
const SHORT_HEADER_LEN: usize = 10;

pub struct Tap<'a> {
    network: &'a Network,
}

impl<'a> Tap<'a> {
    pub fn new(network: &'a Network) -> Self {
        network.ip(&format!("tuntap add {NAME} mode tap vnet_hdr"));
        network.ip(&format!("link set {NAME} txqueuelen {QUEUE_LEN}"));
        // The host is to send no frames of its own.
        network.set(&format!("ipv6/conf/{NAME}/disable_ipv6"), "1");
        Self { network }
    }

    /// Opens it as a backend does, with headers and offloads. Reads do not block.
    #[allow(unsafe_code)]
    pub fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
        let mut request = [0; size_of::<libc::ifreq>()];
        request[..NAME.len()].copy_from_slice(NAME.as_bytes());
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&(flags as u16).to_ne_bytes());
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
        let fd = file.as_raw_fd();
        // SAFETY: the requests take one `ifreq`, one `int` that they only read, and a plain number.
        unsafe {
            check(libc::ioctl(fd, libc::TUNSETIFF, request.as_mut_ptr()))?;
            check(libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &(HEADER_LEN as c_int)))?;
            check(libc::ioctl(fd, libc::TUNSETOFFLOAD, offloads))?;
        }
        Ok(file)
    }

    /// Brings it up. A reader must have it open, or the kernel would drop the first frames.
    pub fn sender(&self, frames: &[(Header, Vec<u8>)]) -> io::Result<Sender> {
        self.network.ip(&format!("link set {NAME} up"));
        let socket =
            socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        take_headers(&socket)?;
        let address = getifaddrs()?
            .filter(|interface| interface.interface_name == NAME)
            .find_map(|interface| interface.address?.as_link_addr().copied());
        bind(socket.as_raw_fd(), &address.ok_or(io::ErrorKind::NotFound)?)?;
        let messages = frames.iter().map(|(header, frame)| message(*header, frame)).collect();
        Ok(Sender { socket: socket.into(), messages })
    }
}

impl Drop for Tap<'_> {
    fn drop(&mut self) {
        self.network.ip(&format!("link delete {NAME}"));
    }
}

pub struct Sender {
    socket: File,
    messages: Vec<Vec<u8>>,
}

impl Sender {
    /// Queues its frames on the TAP, so many `times` over.
    pub fn send(&mut self, times: usize) {
        for message in (0..times).flat_map(|_| &self.messages) {
            self.socket.write_all(message).expect("the TAP has room");
        }
    }

    pub fn send_one(&mut self, header: Header, frame: &[u8]) {
        self.socket.write_all(&message(header, frame)).expect("the TAP has room");
    }
}

fn message(header: Header, frame: &[u8]) -> Vec<u8> {
    [&header.before(&[])[..SHORT_HEADER_LEN], frame].concat()
}

#[allow(unsafe_code)]
fn take_headers(socket: &OwnedFd) -> io::Result<()> {
    const PACKET_VNET_HDR: c_int = 15;
    let on: c_int = 1;
    let (value, len) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes at `value`.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, PACKET_VNET_HDR, value, len)
    })
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
