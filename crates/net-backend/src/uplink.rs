//! A port that leads to the host, and the task that reads from it.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_poll::{Context, Task, TaskId};
use gangway_session::DeviceStatus;

use crate::frame::{Frame, MAX_FRAME_LEN};
use crate::header::HEADER_LEN;
use crate::port::Port;
use crate::switch::Switch;
use crate::tap::Tap;
use crate::{NetCounters, SwitchHandle, TapError};

/// Frames a turn.
const BATCH: usize = 32;

pub struct Uplink {
    pub status: Arc<DeviceStatus>,
    pub counters: Arc<NetCounters>,
}

impl Uplink {
    /// Joins the TAP `interface` to `switch`, and makes it first if it is missing.
    pub fn tap(name: String, interface: &str, switch: &SwitchHandle) -> Result<Self, TapError> {
        let tap = Tap::open(interface)?;
        let file = Arc::clone(&tap.file);
        let uplink =
            Self { status: Arc::new(DeviceStatus::new(name, "uplink")), counters: Arc::default() };
        uplink.status.connected.store(true, Relaxed);
        let reader = TapReader {
            file: Arc::clone(&file),
            readable: true,
            // The spare byte shows up a frame that the kernel had to cut short.
            buffer: vec![0; HEADER_LEN + MAX_FRAME_LEN + 1].into(),
            switch: switch.0.id(),
            port: switch.add_port(Port::new(Some(tap), Arc::clone(&uplink.counters)), None),
            status: Arc::clone(&uplink.status),
        };
        switch.0.poller().attach(reader, Some(file));
        Ok(uplink)
    }
}

struct TapReader {
    file: Arc<File>,
    /// No read has come up empty since the last notice, so polling costs no system call.
    readable: bool,
    /// The destination is known only once the frame has been read, so it is read here.
    buffer: Box<[u8]>,
    switch: TaskId<Switch>,
    port: usize,
    status: Arc<DeviceStatus>,
}

impl Task for TapReader {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.readable {
            return false;
        }
        let now = cx.now;
        let mut ingress = cx.peer(self.switch).ingress(self.port, now);
        for _ in 0..BATCH {
            match (&*self.file)
                .read(&mut self.buffer)
                .map(|len| Frame::parse(&self.buffer[..len], None))
            {
                Ok(Some(frame)) => ingress.forward(&frame),
                Ok(None) => ingress.reject(),
                // The kernel has dropped a frame that a virtio header cannot describe.
                Err(error) if error.kind() == ErrorKind::InvalidInput => ingress.reject(),
                Err(error) => {
                    if error.kind() != ErrorKind::WouldBlock
                        && self.status.connected.swap(false, Relaxed)
                    {
                        self.status.warn(format_args!("the TAP is gone: {error}"));
                    }
                    self.readable = false;
                    break;
                }
            }
        }
        ingress.finish();
        true
    }

    fn park(&mut self) -> bool {
        !self.readable
    }

    fn unpark(&mut self) {}

    fn readable(&mut self, _: u64) {
        self.readable = true;
    }
}
