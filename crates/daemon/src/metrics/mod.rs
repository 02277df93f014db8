//! Serves the metrics, over as much HTTP as a scraper needs.

mod text;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use gangway_session::while_busy;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

use crate::host::Host;

/// Clients that have yet to ask cost a file each, and those that are answered cost a whole reply.
const MAX_ASKING: usize = 128;
const MAX_ANSWERED: usize = 16;
const MAX_REQUEST_LEN: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// It waits for a daemon that is on its way out.
pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let is_busy = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
        let listener = while_busy(|| std::net::TcpListener::bind(address), is_busy)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    listen().with_context(|| format!("cannot serve metrics on {address}"))
}

/// A bounded number of tasks. The oldest makes way for a new one, so that no client keeps another out.
struct Crowd {
    limit: usize,
    tasks: Mutex<VecDeque<AbortHandle>>,
}

impl Crowd {
    fn new(limit: usize) -> Self {
        Self { limit, tasks: Mutex::default() }
    }

    fn spawn(&self, task: impl Future<Output = io::Result<()>> + Send + 'static) {
        let mut tasks = self.tasks.lock().expect("nothing panics under this lock");
        tasks.retain(|task| !task.is_finished());
        if tasks.len() == self.limit {
            tasks.pop_front().inspect(AbortHandle::abort);
        }
        tasks.push_back(tokio::spawn(tokio::time::timeout(PATIENCE, task)).abort_handle());
    }
}

pub async fn serve(listener: TcpListener, host: Arc<Host>) {
    let (asking, answered) = (Crowd::new(MAX_ASKING), Arc::new(Crowd::new(MAX_ANSWERED)));
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (host, answered) = (Arc::clone(&host), Arc::clone(&answered));
        asking.spawn(async move {
            let request = read_request(&mut stream).await?;
            answered
                .spawn(async move { stream.write_all(reply(&request, &host).as_bytes()).await });
            Ok(())
        });
        // One that has asked already is heard before others can push it out.
        tokio::task::yield_now().await;
    }
}

/// Returns its first line.
async fn read_request(stream: &mut TcpStream) -> io::Result<String> {
    let mut lines = BufReader::new(stream.take(MAX_REQUEST_LEN)).lines();
    let request = lines.next_line().await?.ok_or(ErrorKind::UnexpectedEof)?;
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    Ok(request)
}

fn reply(request: &str, host: &Host) -> String {
    let (status, body) = match request.split([' ', '?']).collect::<Vec<_>>()[..] {
        ["GET", "/metrics", ..] => ("200 OK", text::render(&host.stats(None).unwrap_or_default())),
        _ => ("404 Not Found", "Try GET /metrics\n".into()),
    };
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}
