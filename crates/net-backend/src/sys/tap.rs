//! Opens the queues of a TAP that carries virtio headers, and with them the offloads.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use gangway_packet::{Capabilities, MacAddress};
use libc::{c_int, c_uint};

use super::interface::{Interface, InterfaceError, check};
use crate::header::HEADER_LEN;

/// The kernel allows 256, and we take two for each poller.
const MAX_QUEUES: usize = 128;
const SINGLE_QUEUE: c_int = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
const MULTI_QUEUE: c_int = SINGLE_QUEUE | libc::IFF_MULTI_QUEUE;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the TAP {name}: {cause}")]
pub struct TapError {
    name: String,
    cause: Cause,
}

impl TapError {
    /// Another process has the TAP, and may be on its way out.
    pub fn is_busy(&self) -> bool {
        matches!(self.cause, Cause::Busy)
    }
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("cannot open /dev/net/tun: {0}")]
    NoDriver(io::Error),
    #[error("that takes CAP_NET_ADMIN, or a TAP made for this user")]
    Forbidden,
    #[error("another process has it open")]
    Busy,
    #[error("the interface of that name is not a TAP")]
    NotTap,
    #[error(transparent)]
    Interface(#[from] InterfaceError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) struct Tap {
    /// One for each poller, or one in all.
    pub(crate) readers: Vec<Arc<File>>,
    /// One for each poller.
    pub(crate) writers: Vec<Arc<File>>,
    pub(crate) capabilities: Capabilities,
}

/// Attaches to the TAP `name`. If there is none, makes one that is up. Without `keep`, that lasts
/// while it is open.
pub(crate) fn open(name: &str, pollers: usize, keep: bool) -> Result<Tap, TapError> {
    open_queues(name, pollers, keep).map_err(|cause| TapError { name: name.to_owned(), cause })
}

fn open_queues(name: &str, pollers: usize, keep: bool) -> Result<Tap, Cause> {
    let interface = Interface::new(name)?;
    let old_index = interface.index();
    // An existing TAP must be asked for as what it is, single-queue or multi-queue.
    let [wanted, other] =
        if pollers > 1 { [MULTI_QUEUE, SINGLE_QUEUE] } else { [SINGLE_QUEUE, MULTI_QUEUE] };
    let (kind, first) = match open_queue(&interface, wanted) {
        Err(Cause::NotTap) => (other, open_queue(&interface, other)?),
        first => (wanted, first?),
    };
    let capabilities = offer_offloads(&first)?;
    // A daemon that was killed has left its filter behind.
    set_filter(&first, None)?;

    let (mut readers, mut writers) = (vec![first], Vec::new());
    if kind == MULTI_QUEUE && pollers > 1 {
        for _ in 0..pollers.min(MAX_QUEUES) {
            // The kernel moves a flow to the queue that last wrote to it, which would reorder frames.
            // Writes to a detached queue leave it to the flow's hash.
            let writer = open_queue(&interface, kind)?;
            interface.detach_queue(&writer)?;
            writers.push(writer);
        }
        while readers.len() < writers.len() {
            readers.push(open_queue(&interface, kind)?);
        }
    } else {
        writers.push(Arc::clone(&readers[0]));
    }
    if interface.index() != old_index {
        interface.bring_up()?;
        if keep {
            make_persistent(&readers[0])?;
        }
    }
    Ok(Tap { readers, writers: writers.into_iter().cycle().take(pollers).collect(), capabilities })
}

fn open_queue(interface: &Interface<'_>, kind: c_int) -> Result<Arc<File>, Cause> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .map_err(Cause::NoDriver)?;
    interface.attach_queue(&file, kind).map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM) => Cause::Forbidden,
        Some(libc::EBUSY) => Cause::Busy,
        Some(libc::EINVAL) if interface.index().is_some() => Cause::NotTap,
        _ => Cause::Io(error),
    })?;
    Ok(Arc::new(file))
}

/// Has the TAP drop the frames for any station but `only`, or none. Frames for groups always pass.
pub(crate) fn set_filter(tun: &File, only: Option<MacAddress>) -> io::Result<()> {
    /// `struct tun_filter` of linux/if_tun.h.
    #[repr(C)]
    struct Filter {
        flags: u16,
        count: u16,
        address: [u8; 6],
    }
    const ALL_GROUPS: u16 = 1;

    let address = only.map(MacAddress::octets).unwrap_or_default();
    let filter = Filter { flags: ALL_GROUPS, count: only.is_some().into(), address };
    // SAFETY: the request reads the filter with its `count` addresses, and returns that count.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETTXFILTER, &raw const filter) })
}

/// A TAP with no owner would be anybody's to open.
fn make_persistent(tun: &File) -> io::Result<()> {
    set(tun, libc::TUNSETOWNER, rustix::process::geteuid().as_raw())?;
    set(tun, libc::TUNSETPERSIST, 1)
}

fn set(tun: &File, request: libc::Ioctl, value: c_uint) -> io::Result<()> {
    // SAFETY: the requests that this file passes here take a plain number.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(value)) })
}

/// Tells the kernel what we take, and returns what it does.
fn offer_offloads(tun: &File) -> io::Result<Capabilities> {
    // SAFETY: the request reads one `int` through the pointer.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETVNETHDRSZ, &(HEADER_LEN as c_int)) })?;
    let offer = |offloads| set(tun, libc::TUNSETOFFLOAD, offloads);
    let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    // Large UDP frames came with Linux 6.2.
    let uso = offer(tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6).is_ok();
    if !uso {
        offer(tcp)?;
    }
    Ok(Capabilities { uso, ..Capabilities::ALL })
}
