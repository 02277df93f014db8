//! Gives a device one VMM after another.

use std::io;
use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gangway_session::{Device, DeviceStatus, Trouble};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep_until};

use crate::config::{EndpointSpec, Mode};
use crate::socket::{Access, Listener};
use crate::{allocator, sandbox, threads};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

pub(super) enum Socket {
    Server(Listener),
    /// With the earliest time for the next attempt.
    Client(PathBuf, Instant),
}

pub(super) struct Endpoint {
    socket: Socket,
    status: Arc<DeviceStatus>,
    device: Arc<Mutex<Box<dyn Device>>>,
}

impl Endpoint {
    pub(super) fn listen(spec: &EndpointSpec, access: Access) -> anyhow::Result<Socket> {
        Ok(match spec.mode {
            Mode::Server => Socket::Server(Listener::bind(&spec.socket, access)?),
            Mode::Client => Socket::Client(spec.socket.clone(), Instant::now()),
        })
    }

    pub(super) fn new(socket: Socket, device: Box<dyn Device>) -> Self {
        Self { socket, status: Arc::clone(device.status()), device: Arc::new(Mutex::new(device)) }
    }

    /// Serves until `stop`, and then until the device's I/O has ended. A VMM that comes while another
    /// is being served waits its turn.
    pub(super) async fn run(&mut self, stop: impl Future<Output = ()>) {
        let mut stop = std::pin::pin!(stop);
        loop {
            let session = tokio::select! {
                biased;
                () = &mut stop => return,
                session = self.next_session() => session,
            };
            let (stream, mut ended) = match session {
                Ok(session) => session,
                Err(error) => {
                    self.status.warn(format_args!("cannot serve a VMM: {error}"));
                    continue;
                }
            };
            tokio::select! {
                _ = &mut ended => allocator::release_free_pages_soon(),
                () = &mut stop => {
                    // It fails only if the VMM has left already.
                    let _ = stream.shutdown(Shutdown::Both);
                    let _ = ended.await;
                    return;
                }
            };
        }
    }

    /// A VMM can stall its connection at will, so each gets a thread of its own.
    async fn next_session(
        &mut self,
    ) -> io::Result<(Arc<std::os::unix::net::UnixStream>, tokio::sync::oneshot::Receiver<()>)> {
        let stream = Arc::new(self.next_vmm().await.into_std()?);
        stream.set_nonblocking(false)?;
        let (device, session_stream) = (Arc::clone(&self.device), Arc::clone(&stream));
        let serve = move || {
            let mut device = device.lock().expect("sessions do not panic");
            match sandbox::drop_capabilities() {
                Ok(()) => gangway_session::serve(&session_stream, &mut **device),
                Err(error) => {
                    device.status().warn(format_args!("cannot drop capabilities: {error}"))
                }
            }
        };
        let on_limit = || self.status.report(None, Trouble::out_of_threads());
        Ok((stream, threads::spawn("session", serve, on_limit).await))
    }

    async fn next_vmm(&mut self) -> UnixStream {
        let status = &self.status;
        let (path, next_attempt) = match &mut self.socket {
            Socket::Server(listener) => {
                return listener.accept(|trouble| status.report(None, trouble)).await;
            }
            Socket::Client(path, next_attempt) => (&*path, next_attempt),
        };
        let mut last_failure = None;
        loop {
            // A VMM that hangs up at once must not make us spin either.
            sleep_until(*next_attempt).await;
            *next_attempt = Instant::now() + RECONNECT_INTERVAL;
            match UnixStream::connect(path).await {
                Ok(stream) => return stream,
                Err(error) if last_failure.replace(error.kind()) != Some(error.kind()) => {
                    status.info(format_args!("waiting for a VMM at {}: {error}", path.display()));
                }
                Err(_) => {}
            }
        }
    }
}
