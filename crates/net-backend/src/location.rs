//! Where a network interface is, whether or not it exists.

use std::fmt::{self, Display};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Location {
    pub name: String,
    /// The file of its network namespace, unless that is the daemon's own.
    pub netns: Option<PathBuf>,
}

impl Location {
    /// Another interface of the same namespace.
    #[must_use]
    pub fn sibling(&self, name: &str) -> Self {
        Self { name: name.to_owned(), netns: self.netns.clone() }
    }

    /// Runs `action` in the interface's namespace, and tells it that one's number, or zero for our own.
    pub(crate) fn visit<T: Send>(&self, action: impl FnOnce(u64) -> T + Send) -> io::Result<T> {
        let Some(path) = &self.netns else { return Ok(action(0)) };
        let visit = || {
            // A FIFO would wait for its other end.
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
                .map_err(explain)?;
            Ok(action(file.metadata()?.ino()))
        };
        std::thread::scope(|scope| {
            let visitor = std::thread::Builder::new().spawn_scoped(scope, visit)?;
            visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

fn explain(error: Errno) -> io::Error {
    match error {
        Errno::PERM | Errno::NOSYS => {
            io::Error::other("netns= takes CAP_SYS_ADMIN, and under systemd RestrictNamespaces=net")
        }
        Errno::INVAL => io::Error::other("that file is not a network namespace"),
        other => other.into(),
    }
}

impl Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.name)?;
        self.netns.iter().try_for_each(|path| write!(out, " in {}", path.display()))
    }
}
