//! Reads frames from a queue of a NIC.

use gangway_session::DeviceStatus;

use super::batch::Ingress;
use super::reader::{BATCH, Wire};
use crate::forward::Egress;
use crate::frame::{Frame, Tail};
use crate::sys::Socket;

/// Names a socket among those of its poller.
pub(crate) struct XdpReader {
    pub(crate) port: usize,
    pub(crate) position: usize,
}

impl XdpReader {
    fn slot<'a>(&self, ingress: &'a mut Ingress<'_>) -> &'a mut Option<Box<Socket>> {
        match &mut ingress.forwarder.ports[self.port].egress {
            Egress::Xdp(group) => &mut group.sockets[self.position],
            _ => unreachable!("a reader runs on the poller that has its socket"),
        }
    }
}

impl Wire for XdpReader {
    fn read(&mut self, ingress: &mut Ingress<'_>, _: &DeviceStatus) -> bool {
        let Some(mut socket) = self.slot(ingress).take() else { return false };
        let more =
            socket.receive(BATCH, |bytes| ingress.take(Frame::plain(bytes, Tail::None).as_ref()));
        *self.slot(ingress) = Some(socket);
        more
    }
}
