//! The task that reads from one queue of an uplink.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use gangway_poll::{Context, Task, TaskHandle};
use gangway_session::DeviceStatus;

use super::batch::Ingress;
use super::sender::Sender;
use crate::forward::Forwarder;
use crate::options::PortInfo;

/// Frames a turn.
pub(crate) const BATCH: usize = 64;

pub(crate) trait Wire: Send + 'static {
    /// Passes up to [`BATCH`] frames to `ingress`, and returns whether there may be more.
    fn read(&mut self, ingress: &mut Ingress<'_>, status: &DeviceStatus) -> bool;

    /// When to read again, even if no frame has come.
    fn alarm(&self) -> Option<Instant> {
        None
    }
}

pub(crate) struct Reader<W> {
    pub(crate) wire: W,
    /// No read has come up empty since the last notice, so polling costs no system call.
    readable: bool,
    sender: Sender,
    status: Arc<DeviceStatus>,
}

impl<W: Wire> Reader<W> {
    /// `file` becomes readable when the wire has frames.
    pub(crate) fn start(
        wire: W,
        file: Arc<File>,
        forwarder: &TaskHandle<Forwarder>,
        port: &Arc<PortInfo>,
    ) -> TaskHandle<Self> {
        let (sender, status) =
            (Sender::new(forwarder.id(), Arc::clone(port)), Arc::clone(&port.status));
        let account = Some(Arc::clone(&status.account));
        forwarder.poller().attach(Self { wire, readable: true, sender, status }, file, account)
    }
}

impl<W: Wire> Task for Reader<W> {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        self.readable |= self.wire.alarm().is_some_and(|alarm| alarm <= cx.now);
        let has_work =
            self.sender.leftover.is_some() || self.readable && self.sender.may_send(None, cx.now);
        if !has_work {
            return false;
        }
        if let Some(mut ingress) = self.sender.begin(cx) {
            match ingress.has_leftover() {
                true => ingress.carry_on(),
                false => self.readable = self.wire.read(&mut ingress, &self.status),
            }
            ingress.finish();
        }
        true
    }

    fn park(&mut self) -> bool {
        self.sender.gate.is_closed() || !self.readable
    }

    fn alarm(&self) -> Option<Instant> {
        self.sender.gate.alarm().or(self.wire.alarm())
    }

    fn unpark(&mut self) {}

    fn readable(&mut self, _: u64) {
        self.readable = true;
    }
}
