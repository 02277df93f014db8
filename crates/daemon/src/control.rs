//! The control socket: a client sends one line of JSON, and gets one back.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::socket::Listener;
use crate::stats::Report;

const MAX_REQUEST_LEN: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Stats,
}

/// Only the daemon's own user may connect.
pub fn listen(path: &Path) -> anyhow::Result<Listener> {
    Listener::bind(path, 0o600.into())
}

pub async fn serve(listener: Listener, report: Arc<Report>) {
    loop {
        let stream = listener.accept().await;
        tokio::spawn(tokio::time::timeout(PATIENCE, answer(stream, Arc::clone(&report))));
    }
}

async fn answer(mut stream: UnixStream, report: Arc<Report>) -> std::io::Result<()> {
    let mut line = Vec::new();
    tokio::io::BufReader::new((&mut stream).take(MAX_REQUEST_LEN))
        .read_until(b'\n', &mut line)
        .await?;
    let reply = match serde_json::from_slice(&line) {
        Ok(Request::Stats) => json!(*report),
        Err(error) => json!({ "error": format!("bad request: {error}") }),
    };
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
