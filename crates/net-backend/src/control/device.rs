//! The virtio-net device: a switch port with pairs of receive and transmit queues.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::sync::Arc;

use gangway_poll::{Context, TaskHandle};
use gangway_session::{Arrival, Device, DeviceStatus, Features, Virtqueue};
use virtio_bindings::virtio_config::VIRTIO_F_IN_ORDER;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_GUEST_ANNOUNCE, VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF,
};

use super::port::{Forwarders, Kind, PortControl};
use super::rarp;
use super::switches::Switches;
use crate::counters::Tally;
use crate::egress::{Receiver, RxQueue, RxState};
use crate::forward::{Egress, Forwarder, kick_tag};
use crate::header::{self, RECEIVE_FEATURES, SEND_FEATURES};
use crate::ingress::{Sender, TxTask};
use crate::options::{GuestOptions, PortInfo, PortOptions};

pub struct NetDevice {
    port: Arc<PortInfo>,
    state: Arc<RxState>,
    forwarders: Forwarders,
    /// By pair, as is `receivers`.
    transmitters: HashMap<usize, TaskHandle<TxTask>>,
    /// The receive queues that the forwarders know, with a ring or waiting for one.
    receivers: HashSet<usize>,
    has_receive_offloads: bool,
    /// The guest runs elsewhere, so its address may turn up behind another port.
    is_away: bool,
}

impl NetDevice {
    pub fn new(
        name: String,
        port: PortOptions,
        options: GuestOptions,
        switches: &Switches,
    ) -> Self {
        let forwarders = Arc::clone(&switches.forwarders);
        let state =
            Arc::new(RxState::new(options, switches.next_first_forwarder(), forwarders.len()));
        let receiver = |forwarder| Egress::Guest(Receiver::new(Arc::clone(&state), forwarder));
        let (egresses, kind) =
            ((0..forwarders.len()).map(receiver), Kind::Guest(Arc::clone(&state)));
        let port = switches.add_port(DeviceStatus::new(name), port, egresses, |_| kind).info;
        let (transmitters, receivers) = Default::default();
        let mut device = Self {
            port,
            state,
            forwarders,
            transmitters,
            receivers,
            has_receive_offloads: options.has_receive_offloads,
            is_away: false,
        };
        if options.is_incoming {
            device.depart();
        }
        device
    }

    pub fn control(&self) -> PortControl {
        PortControl {
            info: Arc::clone(&self.port),
            kind: Kind::Guest(Arc::clone(&self.state)),
            forwarders: Arc::clone(&self.forwarders),
        }
    }

    pub(super) fn first_forwarder(&self) -> usize {
        self.state.forwarder_of(0)
    }

    fn attach_transmitter(&mut self, queue: Virtqueue, negotiated: Features) {
        let (pair, kick) = (queue.index() / 2, queue.kick_file());
        let forwarder = &self.forwarders[self.state.forwarder_of(pair)];
        let task = TxTask {
            queue,
            capabilities: header::capabilities(negotiated, SEND_FEATURES),
            sender: Sender::new(forwarder.id(), Arc::clone(&self.port)),
        };
        let account = Some(Arc::clone(&self.port.status.account));
        self.transmitters.insert(pair, forwarder.poller().attach(task, kick, account));
    }

    fn attach_receiver(&mut self, queue: Virtqueue, negotiated: Features) {
        let pair = queue.index() / 2;
        let tag = kick_tag(self.port.number, pair);
        let fresh =
            self.receivers.insert(pair).then(|| RxQueue::new(pair, negotiated, &self.state));
        self.with_receiver(pair, move |receiver, tally, cx| {
            cx.watch(queue.kick_file(), tag);
            receiver.attach(queue, fresh, cx.now, tally);
        });
    }

    /// Changes each poller's copy of the port's switch.
    fn change_addresses(&self, change: fn(&mut Forwarder, usize)) {
        let number = self.port.number;
        self.forwarders
            .iter()
            .for_each(|it| it.call(move |forwarder, _| change(forwarder, number)));
    }

    /// Runs `action` on the poller of a pair.
    fn with_receiver<R: Send + 'static>(
        &self,
        pair: usize,
        action: impl FnOnce(&mut Receiver, &mut Tally, &mut Context<'_>) -> R + Send + 'static,
    ) -> R {
        let port = self.port.number;
        self.forwarders[self.state.forwarder_of(pair)].call(move |forwarder, cx| {
            let (receiver, tally) = forwarder.port(port).receiver().expect("the port is a guest's");
            action(receiver, tally, cx)
        })
    }
}

impl Device for NetDevice {
    fn status(&self) -> &Arc<DeviceStatus> {
        &self.port.status
    }

    fn features(&self) -> Features {
        let layout = [VIRTIO_NET_F_MRG_RXBUF, VIRTIO_F_IN_ORDER];
        // The VMM serves these itself, but hides them from the guest unless we offer them.
        let control = [VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_GUEST_ANNOUNCE];
        let receive: &[u32] = if self.has_receive_offloads { &RECEIVE_FEATURES } else { &[] };
        Features::of(&[&layout[..], &control, &SEND_FEATURES, receive].concat())
    }

    fn queue_count(&self) -> usize {
        2 * self.state.pair_count()
    }

    /// A guest that gives up a queue pair still waits for the frames that it has put there.
    fn lead_queue(&self, index: usize) -> Option<usize> {
        (index % 2 == 1).then_some(0)
    }

    fn can_announce(&self) -> bool {
        true
    }

    fn announce(&mut self, address: [u8; 6]) {
        rarp::send(address, &self.port, &self.forwarders[self.state.forwarder_of(0)]);
    }

    fn arrive(&mut self, _: Arrival) -> Result<(), Box<dyn Error + Send + Sync>> {
        if std::mem::take(&mut self.is_away) {
            self.change_addresses(|forwarder, port| forwarder.set_away(port, false));
        }
        Ok(())
    }

    fn depart(&mut self) {
        self.is_away = true;
        self.change_addresses(|forwarder, port| forwarder.set_away(port, true));
    }

    fn attach(&mut self, queue: Virtqueue, negotiated: Features) {
        match queue.index() % 2 {
            0 => self.attach_receiver(queue, negotiated),
            _ => self.attach_transmitter(queue, negotiated),
        }
    }

    fn detach(&mut self, index: usize) -> Virtqueue {
        let (pair, tag) = (index / 2, kick_tag(self.port.number, index / 2));
        let queue = match index % 2 {
            0 => self.with_receiver(pair, move |receiver, tally, cx| {
                cx.unwatch(tag);
                receiver.detach(pair, tally)
            }),
            _ => self.transmitters.remove(&pair).map(|task| task.detach().queue),
        };
        queue.expect("the session detaches only what it attached")
    }

    fn abandon(&mut self, index: usize) {
        let pair = index / 2;
        if index.is_multiple_of(2) && self.receivers.remove(&pair) {
            self.with_receiver(pair, move |receiver, tally, _| receiver.remove(pair, tally));
        }
    }

    fn disconnected(&mut self) {
        self.state.reset_rules();
        self.change_addresses(Forwarder::forget);
    }
}
