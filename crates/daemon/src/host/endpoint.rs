//! Gives a device one VMM after another.

use std::io;
use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gangway_session::{Device, DeviceStatus};
use tokio::net::UnixStream;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until};

use crate::config::{EndpointSpec, Mode};
use crate::socket::Listener;
use crate::{allocator, sandbox};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

pub enum Endpoint {
    Server(Listener),
    /// With the earliest time for the next attempt.
    Client(PathBuf, Instant),
}

impl Endpoint {
    pub fn open(spec: &EndpointSpec) -> anyhow::Result<Self> {
        let path = &spec.socket;
        Ok(match spec.mode {
            Mode::Server => Self::Server(Listener::bind(path, spec.access)?),
            Mode::Client => Self::Client(path.clone(), Instant::now()),
        })
    }

    /// Serves until `stop` changes, and then until the device's I/O has ended. A VMM that comes
    /// while another is being served waits its turn.
    pub async fn run(mut self, device: Box<dyn Device>, mut stop: watch::Receiver<()>) {
        let status = Arc::clone(device.status());
        let device = Arc::new(Mutex::new(device));
        loop {
            let stream = tokio::select! {
                biased;
                _ = stop.changed() => return,
                stream = self.next_vmm(&status) => stream,
            };
            if let Err(error) = serve_on_thread(stream, Arc::clone(&device), stop.clone()).await {
                status.warn(format_args!("cannot serve a VMM: {error}"));
            }
        }
    }

    async fn next_vmm(&mut self, status: &DeviceStatus) -> UnixStream {
        let (path, next_attempt) = match self {
            Self::Server(listener) => return listener.accept().await,
            Self::Client(path, next_attempt) => (&*path, next_attempt),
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

/// A VMM can stall its connection at will, so each gets a thread of its own.
async fn serve_on_thread(
    stream: UnixStream,
    device: Arc<Mutex<Box<dyn Device>>>,
    mut stop: watch::Receiver<()>,
) -> io::Result<()> {
    let stream = Arc::new(stream.into_std()?);
    stream.set_nonblocking(false)?;
    let (running, mut ended) = oneshot::channel::<()>();
    let session_stream = Arc::clone(&stream);
    std::thread::Builder::new().name("session".into()).spawn(move || {
        let _running = running;
        let mut device = device.lock().expect("sessions do not panic");
        match sandbox::drop_capabilities() {
            Ok(()) => gangway_session::serve(&session_stream, &mut **device),
            Err(error) => device.status().warn(format_args!("cannot drop capabilities: {error}")),
        }
        allocator::release_free_pages();
    })?;
    tokio::select! {
        _ = &mut ended => {}
        _ = stop.changed() => {
            stream.shutdown(Shutdown::Both)?;
            let _ = ended.await;
        }
    }
    Ok(())
}
