//! Looks at the host's interfaces, and puts them into bridges.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;
use rustix::net::AddressFamily;

use super::interface::{Interface, open_socket};
use crate::location::Location;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Link {
    Up,
    /// A TAP has no carrier while nobody has it open, and for a moment after.
    NoCarrier,
    Down,
    #[default]
    Missing,
}

/// What is at a location now.
#[derive(Clone, Copy, Default)]
pub struct Sighting {
    /// Each differs for a successor of the same name, and is `None` if there is none.
    pub namespace: Option<u64>,
    pub index: Option<u32>,
    pub link: Link,
}

impl Sighting {
    /// In the daemon's own namespace, it never waits.
    pub fn at(location: &Location) -> io::Result<Self> {
        let look = |namespace| {
            let interface = Interface::through(control_socket(location)?, &location.name);
            let link = match interface.flags() {
                Ok(flags) if flags & libc::IFF_UP == 0 => Link::Down,
                Ok(flags) if flags & libc::IFF_RUNNING == 0 => Link::NoCarrier,
                Ok(_) => Link::Up,
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Link::Missing,
                Err(error) => return Err(error),
            };
            Ok(Self { namespace: Some(namespace), index: interface.index(), link })
        };
        match location.visit(look) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            outcome => outcome?,
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.namespace, self.index) == (other.namespace, other.index)
    }
}

/// Our own namespace's is kept, since thousands of links may be watched. Another's would keep that alive.
fn control_socket(location: &Location) -> io::Result<Arc<OwnedFd>> {
    static OWN: OnceLock<Arc<OwnedFd>> = OnceLock::new();
    let open = || open_socket(AddressFamily::UNIX).map(Arc::new);
    match (&location.netns, OWN.get()) {
        (Some(_), _) => open(),
        (None, Some(socket)) => Ok(Arc::clone(socket)),
        (None, None) => open().inspect(|socket| _ = OWN.set(Arc::clone(socket))),
    }
}

/// An interface that is in the bridge already stays as it is.
pub fn join_bridge(port: &Location, bridge: &str) -> Result<(), String> {
    let join = |_| {
        let control = control_socket(port)?;
        let index = Interface::through(Arc::clone(&control), &port.name).index();
        let (index, bridge) = (index.ok_or(Errno::NODEV)?, Interface::through(control, bridge));
        let Err(error) = bridge.add_port(index) else { return Ok(()) };
        Err(io::Error::other(match Errno::from_io_error(&error) {
            Some(Errno::BUSY) if bridge.has_port(index)? => return Ok(()),
            Some(Errno::BUSY) => "it is a port of another",
            Some(Errno::OPNOTSUPP) => "that is not a bridge",
            Some(Errno::PERM) => "that takes CAP_NET_ADMIN",
            _ => return Err(error),
        }))
    };
    let outcome = port.visit(join).and_then(|outcome| outcome);
    outcome.map_err(|error| format!("cannot put {port} into the bridge {bridge}: {error}"))
}
