//! Listening sockets that never take over a path which someone else is using.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};
use tracing::warn;

const BACKLOG: i32 = 16;
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// Removes its socket file when dropped.
pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
    identity: (u64, u64),
}

impl Listener {
    /// The file gets the permissions `mode`, less the umask, from its first moment.
    pub fn bind(path: &Path, mode: Mode) -> anyhow::Result<Self> {
        let bind = || {
            let address = address(path)?;
            remove_if_stale(path, &address)?;
            let socket = new_socket()?;
            rustix::fs::fchmod(&socket, mode)?;
            rustix::net::bind(&socket, &address)?;
            rustix::net::listen(&socket, BACKLOG)?;
            let listener = UnixListener::from_std(socket.into())?;
            anyhow::Ok(Self { listener, path: path.to_owned(), identity: identity(path)? })
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => warn!("cannot accept on {}: {error}", self.path.display()),
            }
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

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn remove_if_stale(path: &Path, address: &SocketAddrUnix) -> anyhow::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.file_type().is_socket() => {}
        Ok(_) => bail!("it exists and is not a socket"),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error.into()),
    }
    // A datagram probe tells a bound stream socket from a dead file, and its owner sees nothing.
    let probe = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    match rustix::net::connect(&probe, address) {
        Err(Errno::CONNREFUSED) => Ok(fs::remove_file(path)?),
        Ok(()) | Err(Errno::PROTOTYPE) => bail!("it is in use by a running process"),
        Err(error) => Err(error.into()),
    }
}
