//! A TAP interface that carries virtio headers, and with them the offloads.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use gangway_reassembly::FrameSource;
use libc::{c_int, c_short, ifreq};
use rustix::net::{AddressFamily, SocketType, netdevice, socket};

use crate::frame::Frame;
use crate::header::{self, HEADER_LEN};

#[derive(Debug, thiserror::Error)]
#[error("cannot use the TAP {name}: {cause}")]
pub struct TapError {
    name: String,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("its name must be 1 to 15 bytes, with no '/', ':', '%' or spaces")]
    BadName,
    #[error("cannot open /dev/net/tun: {0}")]
    NoDriver(io::Error),
    #[error("that takes CAP_NET_ADMIN, or a TAP made for this user")]
    Forbidden,
    #[error("another process has it open")]
    Busy,
    #[error("the interface of that name is not a TAP")]
    NotTap,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) struct Tap {
    pub(crate) file: Arc<File>,
    /// Joins a frame's virtio header and its private part, or all of a very scattered frame.
    prefix: Vec<u8>,
}

impl Tap {
    /// Attaches to the TAP `name`. If there is none, makes one that is up and lasts while it is open.
    pub(crate) fn open(name: &str) -> Result<Self, TapError> {
        let file = open_file(name).map_err(|cause| TapError { name: name.to_owned(), cause })?;
        Ok(Self { file: Arc::new(file), prefix: Vec::new() })
    }

    pub(crate) fn send(&mut self, frame: &Frame<'_>) -> io::Result<()> {
        self.prefix.clear();
        self.prefix.extend_from_slice(&header::encode(frame.offload, 0));
        self.prefix.extend_from_slice(frame.head);
        if let Some(tail) = frame.tail {
            if let Some(sent) = tail.send_after(&self.prefix, self.file.as_fd()) {
                return sent.map(drop);
            }
            self.prefix.resize(HEADER_LEN + frame.total_len(), 0);
            frame.copy_out(0, &mut self.prefix[HEADER_LEN..]);
        }
        (&*self.file).write(&self.prefix).map(drop)
    }
}

fn open_file(name: &str) -> Result<File, Cause> {
    let mut request = InterfaceRequest::new(name)?;
    let control = socket(AddressFamily::UNIX, SocketType::DGRAM, None).map_err(io::Error::from)?;
    let existed = netdevice::name_to_index(&control, name).is_ok();
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .map_err(Cause::NoDriver)?;

    // An existing TAP must be asked for as what it is, single-queue or multi-queue.
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let attached = match request.exchange_flags(&file, libc::TUNSETIFF, flags) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            request.exchange_flags(&file, libc::TUNSETIFF, flags | libc::IFF_MULTI_QUEUE)
        }
        other => other,
    };
    attached.map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM) => Cause::Forbidden,
        Some(libc::EBUSY) => Cause::Busy,
        Some(libc::EINVAL) if existed => Cause::NotTap,
        _ => Cause::Io(error),
    })?;

    let offloads = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    // SAFETY: the request reads one `int` through the pointer.
    check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETVNETHDRSZ, &(HEADER_LEN as c_int)) })?;
    // SAFETY: the request takes a plain number.
    check(unsafe {
        libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads))
    })?;

    if !existed {
        let flags = request.exchange_flags(&control, libc::SIOCGIFFLAGS as _, 0)?;
        request.exchange_flags(&control, libc::SIOCSIFFLAGS as _, flags | libc::IFF_UP)?;
    }
    Ok(file)
}

struct InterfaceRequest(ifreq);

impl InterfaceRequest {
    fn new(name: &str) -> Result<Self, Cause> {
        // The kernel would fill a '%d' in with a number of its choice.
        let forbidden = |letter: char| "/:%\0".contains(letter) || letter.is_whitespace();
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(forbidden) {
            return Err(Cause::BadName);
        }
        // SAFETY: all zeroes is a valid `ifreq`.
        let mut request: ifreq = unsafe { mem::zeroed() };
        for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
            *slot = byte as libc::c_char;
        }
        Ok(Self(request))
    }

    /// Makes a request that takes an `ifreq` with flags, and returns the flags that come back.
    fn exchange_flags(
        &mut self,
        fd: &impl AsRawFd,
        request: libc::Ioctl,
        flags: c_int,
    ) -> io::Result<c_int> {
        self.0.ifr_ifru.ifru_flags = flags as c_short;
        // SAFETY: the three requests made in this file touch one `ifreq`, and nothing else.
        check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut self.0) })?;
        // SAFETY: they leave the flags as the union's live field.
        Ok(unsafe { self.0.ifr_ifru.ifru_flags }.into())
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
