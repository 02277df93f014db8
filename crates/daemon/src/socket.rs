//! Listening sockets that never take over a path which someone else is using.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use gangway_session::{Condition, Trouble};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};
use tracing::warn;

const BACKLOG: i32 = 16;
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// Who may connect. What is left out follows the daemon's user and umask.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Access {
    pub owner: Option<u32>,
    pub group: Option<u32>,
    pub permissions: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("it is in use by a running process")]
pub struct InUse;

/// What is at a socket's path.
#[derive(PartialEq, Eq)]
pub enum Occupant {
    Nothing,
    /// A socket file that nobody has open.
    Stale,
    Live,
}

/// Removes its socket file when dropped.
pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
    identity: (u64, u64),
}

impl Listener {
    /// The file has its owner and permissions from its first moment.
    pub fn bind(path: &Path, access: Access) -> anyhow::Result<Self> {
        let bind = || {
            match occupant(path)? {
                Occupant::Nothing => {}
                Occupant::Stale => fs::remove_file(path)?,
                Occupant::Live => bail!(InUse),
            }
            let socket = new_socket()?;
            if access == Access::default() {
                listen(&socket, path)?;
            } else {
                listen_with(&socket, path, access)?;
            }
            let listener = UnixListener::from_std(socket.into())?;
            anyhow::Ok(Self { listener, path: path.to_owned(), identity: identity(path)? })
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// Tells `complain` of the first failure, and keeps trying.
    pub async fn accept(&self, complain: impl FnOnce(Trouble)) -> UnixStream {
        let mut complain = Some(complain);
        loop {
            let error = match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => error,
            };
            let Trouble { condition, cause } = match Errno::from_io_error(&error) {
                Some(Errno::MFILE | Errno::NFILE) => Trouble::out_of_files(),
                _ => Trouble::new(Condition::VmmRefused, error),
            };
            let cause = format!("cannot accept on {}: {cause}", self.path.display());
            complain.take().into_iter().for_each(|it| it(Trouble::new(condition, &cause)));
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The path may have been given to another socket since.
        if identity(&self.path).is_ok_and(|identity| identity == self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

pub fn address(path: &Path) -> anyhow::Result<SocketAddrUnix> {
    // The longest that leaves room for a NUL, which other programs insist on.
    const MAX_PATH_LEN: usize = 107;
    let address = SocketAddrUnix::new(path).ok().filter(|_| path.as_os_str().len() <= MAX_PATH_LEN);
    address.ok_or_else(|| anyhow!("a socket's path can be at most {MAX_PATH_LEN} bytes long"))
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

fn listen(socket: &OwnedFd, path: &Path) -> anyhow::Result<()> {
    rustix::net::bind(socket, &address(path)?)?;
    Ok(rustix::net::listen(socket, BACKLOG)?)
}

/// Sets the file up under another name.
fn listen_with(socket: &OwnedFd, path: &Path, access: Access) -> anyhow::Result<()> {
    let by_fd = |fd: &OwnedFd| PathBuf::from(format!("/proc/self/fd/{}", fd.as_raw_fd()));
    let open = |path: &Path, flags| {
        rustix::fs::open(path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    };
    // By way of the directory's descriptor, the other name is never too long.
    let directory = open(&path.with_file_name("."), OFlags::DIRECTORY)?;
    let draft = by_fd(&directory).join(format!(".gangway-{:x}", RandomState::new().hash_one(path)));
    rustix::fs::fchmod(socket, access.permissions.unwrap_or(0o777).into())?;
    listen(socket, &draft)?;
    let finish = || {
        // Whoever else may write the directory could have put another file there.
        let file = open(&draft, OFlags::NOFOLLOW)?;
        ensure!(by_fd(&file).metadata()?.file_type().is_socket(), "it was replaced");
        if let Some(bits) = access.permissions {
            rustix::fs::chmod(by_fd(&file), bits.into())?;
        }
        chown(by_fd(&file), access.owner, access.group).context(
            "cannot set its owner or group, which takes CAP_CHOWN, or for a group that the daemon is in it",
        )?;
        Ok(rustix::fs::renameat_with(CWD, &draft, CWD, path, RenameFlags::NOREPLACE)?)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&draft))
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Any other kind of file is an error.
pub fn occupant(path: &Path) -> anyhow::Result<Occupant> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.file_type().is_socket() => {}
        Ok(_) => bail!("it exists and is not a socket"),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Occupant::Nothing),
        Err(error) => return Err(error.into()),
    }
    // A datagram probe tells a bound stream socket from a dead file, and its owner sees nothing.
    let probe = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    match rustix::net::connect(&probe, &address(path)?) {
        Err(Errno::CONNREFUSED) => Ok(Occupant::Stale),
        Ok(()) | Err(Errno::PROTOTYPE) => Ok(Occupant::Live),
        Err(error) => Err(error.into()),
    }
}
