//! The control socket: a client sends one line of JSON, and gets one back.

mod capture;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gangway_session::while_busy;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tracing::warn;

use crate::config::{Changes, Keys, Kind};
use crate::host::Host;
use crate::socket::{Access, InUse, Listener};

const MAX_REQUEST_LEN: u64 = 64 << 10;
/// For a client to send its request, and to take the answer.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    /// With a name, these two are for one device.
    Stats {
        name: Option<String>,
    },
    List {
        name: Option<String>,
    },
    Add {
        kind: Kind,
        keys: Keys,
    },
    Remove {
        name: String,
        #[serde(default)]
        force: bool,
        #[serde(default)]
        delete_tap: bool,
    },
    Set {
        name: String,
        keys: Changes,
    },
    /// With neither `size` nor `grow`, the disk takes over the size of its store.
    Resize {
        name: String,
        size: Option<u64>,
        grow: Option<u64>,
    },
    Pause {
        names: Vec<String>,
        timeout_ms: Option<u64>,
    },
    Resume {
        names: Vec<String>,
    },
    /// This and the next are answered when they have ended. A client that hangs up cancels them.
    Snapshot {
        files: Vec<SnapshotFile>,
        reflink: Option<bool>,
    },
    Move {
        name: String,
        path: PathBuf,
        #[serde(default)]
        overwrite: bool,
    },
    Cancel {
        name: String,
    },
    Reload,
    /// The answer is followed by a pcap file, which ends when either side hangs up.
    Capture {
        name: String,
        count: Option<u64>,
        snap_len: Option<u32>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct SnapshotFile {
    pub name: String,
    pub path: PathBuf,
}

/// Only the daemon's own user may connect, and `group`. It waits for a daemon that is on its way out.
pub fn listen(path: &Path, group: Option<u32>) -> anyhow::Result<Listener> {
    let permissions = Some(if group.is_some() { 0o660 } else { 0o600 });
    let access = Access { owner: None, group, permissions };
    while_busy(|| Listener::bind(path, access), anyhow::Error::is::<InUse>)
}

pub async fn serve(listener: Listener, host: Arc<Host>) {
    loop {
        let stream = listener.accept(|trouble| warn!("{}", trouble.cause)).await;
        tokio::spawn(answer(stream, Arc::clone(&host)));
    }
}

/// An error means that the client has gone.
async fn answer(mut stream: UnixStream, host: Arc<Host>) -> anyhow::Result<()> {
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_LEN));
    timeout(PATIENCE, reader.read_until(b'\n', &mut line)).await??;
    // One that has only stopped sending is still there.
    let has_left = || {
        let mut socket = [PollFd::new(&stream, PollFlags::empty())];
        poll(&mut socket, Some(&Timespec::default())).is_ok_and(|count| count > 0)
    };
    let outcome = match serde_json::from_slice(&line).context("bad request") {
        Err(error) => Err(error),
        Ok(Request::Stats { name }) => host.stats(name.as_deref()),
        Ok(Request::List { name }) => host.list(name.as_deref()),
        Ok(Request::Add { kind, keys }) => host.add(kind, keys).await,
        Ok(Request::Remove { name, force, delete_tap }) => {
            host.remove(&name, force, delete_tap).await
        }
        Ok(Request::Set { name, keys }) => host.set(&name, keys).await,
        Ok(Request::Resize { name, size, grow }) => host.resize(&name, size, grow).await,
        Ok(Request::Pause { names, timeout_ms }) => {
            host.pause(names, timeout_ms.map(Duration::from_millis)).await
        }
        Ok(Request::Resume { names }) => host.resume(names),
        Ok(Request::Snapshot { files, reflink }) => {
            let files = files.into_iter().map(|file| (file.name, file.path)).collect();
            host.snapshot(files, reflink.unwrap_or(true), &has_left).await
        }
        Ok(Request::Move { name, path, overwrite }) => {
            host.move_image(name, path, overwrite, &has_left).await
        }
        Ok(Request::Cancel { name }) => host.cancel(&name),
        Ok(Request::Reload) => host.reload().await,
        Ok(Request::Capture { name, count, snap_len }) => match capture::port(&host, &name) {
            Ok(port) => return capture::run(stream, port, count, snap_len).await,
            Err(error) => Err(error),
        },
    };
    reply(&mut stream, outcome.unwrap_or_else(|error| json!({ "error": format!("{error:#}") })))
        .await
}

async fn reply(stream: &mut UnixStream, reply: Value) -> anyhow::Result<()> {
    Ok(timeout(PATIENCE, stream.write_all(format!("{reply}\n").as_bytes())).await??)
}
