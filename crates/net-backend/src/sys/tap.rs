//! Opens the queues of a TAP or a macvtap that carry virtio headers, and with them the offloads.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use gangway_packet::Capabilities;
use libc::c_int;

use super::interface::{Interface, InterfaceError};
use super::tap_queue::{
    is_persistent, make_persistent, make_transient, offer_offloads, set_filter,
};
use crate::location::Location;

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

    pub fn is_missing(&self) -> bool {
        matches!(self.cause, Cause::Missing | Cause::NoNamespace)
    }
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("there is no such interface")]
    Missing,
    #[error("there is no such namespace")]
    NoNamespace,
    #[error("cannot open {0}: {1}")]
    NoDevice(String, io::Error),
    #[error("that takes CAP_NET_ADMIN, or a TAP made for this user")]
    Forbidden,
    #[error("another process has it open")]
    Busy,
    #[error("the interface of that name is not a TAP")]
    NotTap,
    #[error("it is not a TAP, or {0} belongs to a macvtap in another namespace")]
    OtherMacvtap(String),
    #[error("it is a macvtap, which only `ip link delete` deletes")]
    Undeletable,
    #[error(transparent)]
    Interface(#[from] InterfaceError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    Fail,
    /// One that is up, and lasts while it is open.
    Make,
    MakeToKeep,
}

pub struct Tap {
    /// One for each queue that was asked for, or one in all. Likewise for the writers.
    pub(crate) readers: Vec<Arc<File>>,
    pub(crate) writers: Vec<Arc<File>>,
    pub(crate) capabilities: Capabilities,
    pub(crate) is_macvtap: bool,
    pub is_new: bool,
    /// It outlasts the daemon.
    pub is_persistent: bool,
}

impl Tap {
    /// It may block.
    pub fn open(at: &Location, queues: usize, if_missing: IfMissing) -> Result<Self, TapError> {
        let outcome = match at.visit(|_| Self::open_here(&at.name, queues, if_missing)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Cause::NoNamespace),
            outcome => outcome.unwrap_or_else(|error| Err(error.into())),
        };
        outcome.map_err(|cause| TapError { name: at.to_string(), cause })
    }

    /// One that is missing is no error. It may block.
    pub fn delete(at: &Location) -> Result<(), TapError> {
        let outcome = match Self::open(at, 1, IfMissing::Fail) {
            Err(error) if error.is_missing() => Ok(()),
            Ok(Self { is_macvtap: true, .. }) => Err(Cause::Undeletable),
            tap => make_transient(&tap?.readers[0]).map_err(Cause::Io),
        };
        outcome.map_err(|cause| TapError { name: at.to_string(), cause })
    }

    fn open_here(name: &str, queues: usize, if_missing: IfMissing) -> Result<Self, Cause> {
        let interface = Interface::new(name)?;
        let (old_index, may_make) = (interface.index(), if_missing != IfMissing::Fail);
        if old_index.is_none() && !may_make {
            return Err(Cause::Missing);
        }
        // An existing TAP must be asked for as what it is, single-queue or multi-queue.
        let [wanted, other] =
            if queues > 1 { [MULTI_QUEUE, SINGLE_QUEUE] } else { [SINGLE_QUEUE, MULTI_QUEUE] };
        let attempt = |kind| open_queue(&interface, kind).map(|first| (kind, first));
        let (kind, first) = match attempt(wanted) {
            Err(Cause::NotTap) => match attempt(other) {
                Err(Cause::NotTap) => return Self::open_macvtap(&interface),
                outcome => outcome?,
            },
            outcome => outcome?,
        };
        let is_new = interface.index() != old_index;
        if is_new && !may_make {
            // It has just been deleted. The kernel has made another, which goes with `first`.
            return Err(Cause::Missing);
        }
        let capabilities = offer_offloads(&first)?;
        // A daemon that was killed has left its filter behind.
        set_filter(&first, None)?;

        let (mut readers, mut writers) = (vec![first], Vec::new());
        if kind == MULTI_QUEUE && queues > 1 {
            for _ in 0..queues.min(MAX_QUEUES) {
                // The kernel moves a flow to the queue that last wrote to it, which would reorder
                // frames. Writes to a detached queue leave it to the flow's hash.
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
        if is_new {
            interface.bring_up()?;
            if if_missing == IfMissing::MakeToKeep {
                make_persistent(&readers[0])?;
            }
        }
        let is_persistent = is_persistent(&readers[0])?;
        Ok(Self { readers, writers, capabilities, is_macvtap: false, is_new, is_persistent })
    }

    fn open_macvtap(interface: &Interface<'_>) -> Result<Self, Cause> {
        let path = format!("/dev/tap{}", interface.index().ok_or(Cause::Missing)?);
        let queue = match open_device(&path) {
            Err(Cause::NoDevice(_, error)) if error.kind() == ErrorKind::NotFound => {
                return Err(Cause::NotTap);
            }
            queue => queue?,
        };
        if !interface.owns(&queue)? {
            return Err(Cause::OtherMacvtap(path));
        }
        interface.attach_queue(&queue, SINGLE_QUEUE)?;
        Ok(Self {
            capabilities: offer_offloads(&queue)?,
            readers: vec![Arc::clone(&queue)],
            writers: vec![queue],
            is_macvtap: true,
            is_new: false,
            is_persistent: true,
        })
    }
}

fn open_device(path: &str) -> Result<Arc<File>, Cause> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.map(Arc::new).map_err(|error| Cause::NoDevice(path.to_owned(), error))
}

fn open_queue(interface: &Interface<'_>, kind: c_int) -> Result<Arc<File>, Cause> {
    let file = open_device("/dev/net/tun")?;
    interface.attach_queue(&file, kind).map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM) => Cause::Forbidden,
        Some(libc::EBUSY) => Cause::Busy,
        Some(libc::EINVAL) if interface.index().is_some() => Cause::NotTap,
        _ => Cause::Io(error),
    })?;
    Ok(file)
}
