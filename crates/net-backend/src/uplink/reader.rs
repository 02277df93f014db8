//! The task that reads from one queue of an uplink.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use gangway_poll::{Context, Task, TaskHandle};
use gangway_session::DeviceStatus;

use crate::ingress::{Ingress, Source};
use crate::port::PortInfo;
use crate::shard::Shard;

/// Frames a turn.
pub(super) const BATCH: usize = 64;

/// Takes a reader off its poller.
pub(super) type Stopper = Box<dyn FnOnce() + Send>;

pub(super) trait Wire: Send + 'static {
    /// Passes up to [`BATCH`] frames to `ingress`, and returns whether there may be more.
    fn read(&mut self, ingress: &mut Ingress<'_>, status: &DeviceStatus) -> bool;
}

pub(super) struct Reader<W> {
    wire: W,
    /// No read has come up empty since the last notice, so polling costs no system call.
    readable: bool,
    source: Source,
    status: Arc<DeviceStatus>,
}

impl<W: Wire> Reader<W> {
    /// `file` becomes readable when the wire has frames.
    pub(super) fn start(
        wire: W,
        file: Arc<File>,
        shard: &TaskHandle<Shard>,
        port: &Arc<PortInfo>,
    ) -> Stopper {
        let (source, status) =
            (Source::new(shard.id(), Arc::clone(port)), Arc::clone(&port.status));
        let task = shard.poller().attach(Self { wire, readable: true, source, status }, Some(file));
        Box::new(move || drop(task.detach()))
    }
}

impl<W: Wire> Task for Reader<W> {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        if self.source.is_paused(cx.now) || !self.readable {
            return false;
        }
        if let Some(mut ingress) = self.source.begin(cx) {
            self.readable = self.wire.read(&mut ingress, &self.status);
            ingress.finish();
        }
        true
    }

    fn park(&mut self) -> bool {
        self.source.pause.is_on() || !self.readable
    }

    fn alarm(&self) -> Option<Instant> {
        self.source.pause.alarm()
    }

    fn unpark(&mut self) {}

    fn readable(&mut self, _: u64) {
        self.readable = true;
    }
}
