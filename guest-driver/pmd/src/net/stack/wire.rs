//! Shows smoltcp a link as one of its devices.

use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::time::Instant;

use crate::net::{ETHERNET_HEADER_LEN, Frame, Link, MAX_FRAME_LEN};
use crate::{Error, Result};

pub(super) struct Wire<L> {
    pub(super) sender: Sender<L>,
    arrived: Box<Frame>,
}

pub(super) struct Sender<L> {
    pub(super) link: L,
    /// The first since it was last taken. smoltcp has no way to pass one on.
    pub(super) error: Option<Error>,
    draft: Box<Frame>,
}

impl<L> Sender<L> {
    fn note<T: Default>(&mut self, call: impl FnOnce(&mut L, &Frame) -> Result<T>) -> T {
        call(&mut self.link, &self.draft).unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            T::default()
        })
    }
}

impl<L> Wire<L> {
    pub(super) fn new(link: L) -> Self {
        let blank = || Box::new([0; MAX_FRAME_LEN]);
        Self { sender: Sender { link, error: None, draft: blank() }, arrived: blank() }
    }
}

pub(super) struct Arrival<'a>(&'a [u8]);

impl phy::RxToken for Arrival<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<L: Link> phy::TxToken for &mut Sender<L> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let outcome = write(&mut self.draft[..len]);
        // Only an answer can find no room, and the protocols get over its loss.
        self.note(|link, draft| link.send(&draft[..len]));
        outcome
    }
}

impl<L: Link> phy::Device for Wire<L> {
    type RxToken<'a>
        = Arrival<'a>
    where
        L: 'a;
    type TxToken<'a>
        = &'a mut Sender<L>
    where
        L: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrival<'_>, &mut Sender<L>)> {
        let len = self.sender.note(|link, _| link.receive(&mut self.arrived))?;
        Some((Arrival(&self.arrived[..len]), &mut self.sender))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Sender<L>> {
        self.sender.note(|link, _| link.can_send()).then_some(&mut self.sender)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit =
            MAX_FRAME_LEN.min(ETHERNET_HEADER_LEN + self.sender.link.mtu());
        capabilities
    }
}
