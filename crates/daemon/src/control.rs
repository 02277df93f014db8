//! The control socket: a client sends one line of JSON, and gets one back.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use gangway_blk_backend::Disk;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tracing::info;

use crate::socket::{Access, Listener};
use crate::stats::Report;

const MAX_REQUEST_LEN: u64 = 4096;
/// A resize waits for a sync.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Stats,
    /// With no `size`, the disk takes over that of its store.
    Resize {
        name: String,
        size: Option<u64>,
    },
}

/// What the control socket can reach.
pub struct Controls {
    pub report: Report,
    pub disks: Vec<Arc<Disk>>,
}

impl Controls {
    async fn obey(&self, line: &[u8]) -> anyhow::Result<Value> {
        match serde_json::from_slice(line).context("bad request")? {
            Request::Stats => Ok(json!(self.report)),
            Request::Resize { name, size } => {
                let disk = self.disks.iter().find(|disk| disk.status.name == name);
                let disk = Arc::clone(disk.with_context(|| format!("there is no disk {name}"))?);
                let resizing = tokio::task::spawn_blocking(move || disk.resize(size));
                let (size, notified) =
                    resizing.await?.with_context(|| format!("cannot resize {name}"))?;
                info!("{name}: now has {size} bytes");
                Ok(json!({ "name": name, "size": size, "notified": notified }))
            }
        }
    }
}

/// Only the daemon's own user may connect.
pub fn listen(path: &Path) -> anyhow::Result<Listener> {
    Listener::bind(path, Access { permissions: Some(0o600), ..Access::default() })
}

pub async fn serve(listener: Listener, controls: Arc<Controls>) {
    loop {
        let stream = listener.accept().await;
        tokio::spawn(tokio::time::timeout(PATIENCE, answer(stream, Arc::clone(&controls))));
    }
}

async fn answer(mut stream: UnixStream, controls: Arc<Controls>) -> std::io::Result<()> {
    let mut line = Vec::new();
    tokio::io::BufReader::new((&mut stream).take(MAX_REQUEST_LEN))
        .read_until(b'\n', &mut line)
        .await?;
    let reply =
        controls.obey(&line).await.unwrap_or_else(|error| json!({ "error": format!("{error:#}") }));
    stream.write_all(format!("{reply}\n").as_bytes()).await
}

/// The client's side.
pub fn ask(path: &Path, request: &Request) -> anyhow::Result<Value> {
    let exchange = || {
        let mut stream = std::os::unix::net::UnixStream::connect(path)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("{}\n", json!(request)).as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        serde_json::from_str::<Value>(&line).context("it is not a control socket")
    };
    let reply =
        exchange().with_context(|| format!("no answer from a daemon at {}", path.display()))?;
    if let Some(error) = reply["error"].as_str() {
        bail!("the daemon says: {error}");
    }
    Ok(reply)
}
