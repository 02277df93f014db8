//! The virtio-net device: a switch port with pairs of receive and transmit queues.

pub(crate) mod express;
mod rarp;
mod receive;
mod rx_queue;
mod rx_ring;
mod shared;
mod transmit;

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use gangway_poll::{Context, TaskHandle};
use gangway_reassembly::Rules;
use gangway_session::{Device, DeviceStatus, Features, Virtqueue};
use gangway_switch::Switch;
pub(crate) use receive::{Receiver, Target};
use rx_queue::RxQueue;
pub(crate) use shared::Shared;
use transmit::TxQueue;
use virtio_bindings::virtio_config::VIRTIO_F_IN_ORDER;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};

use crate::fabric::Shards;
use crate::header::{self, RECEIVE_FEATURES, SEND_FEATURES};
use crate::ingress::Source;
use crate::port::{Egress, PortInfo};
use crate::shard::kick_tag;
use crate::{Fabric, PortHandle, PortOptions, Tally};

#[derive(Clone, Copy)]
pub struct GuestOptions {
    pub queue_pairs: u16,
    /// What each VMM starts with. Its guest may ask for less, and for a hold up to `max_hold`.
    pub rules: Rules,
    pub max_hold: Duration,
    /// The guest runs elsewhere until it starts a queue here.
    pub is_incoming: bool,
}

impl GuestOptions {
    fn limits(&self) -> Rules {
        Rules { hold: self.max_hold, ..self.rules }
    }
}

pub struct NetDevice {
    port: Arc<PortInfo>,
    shared: Arc<Shared>,
    shards: Shards,
    /// By pair, as is `receivers`.
    transmitters: HashMap<usize, TaskHandle<TxQueue>>,
    /// The receive queues that the shards know, with a ring or waiting for one.
    receivers: HashSet<usize>,
    /// The guest runs elsewhere, so its address may turn up behind another port.
    is_away: bool,
}

impl NetDevice {
    pub fn new(
        name: String,
        port: PortOptions,
        options: GuestOptions,
        fabric: &mut Fabric,
    ) -> Self {
        let shards = Arc::clone(&fabric.shards);
        let shared = Arc::new(Shared::new(options, fabric.next_first_shard(), shards.len()));
        let receiver = |shard| Egress::Guest(Receiver::new(Arc::clone(&shared), shard));
        let port = fabric.add_port(DeviceStatus::new(name), port, (0..shards.len()).map(receiver));
        let (transmitters, receivers) = Default::default();
        let mut device = Self { port, shared, shards, transmitters, receivers, is_away: false };
        if options.is_incoming {
            device.depart();
        }
        device
    }

    pub fn handle(&self, fabric: &Fabric) -> PortHandle {
        PortHandle::new(Arc::clone(&self.port), Some(Arc::clone(&self.shared)), fabric)
    }

    fn attach_transmitter(&mut self, queue: Virtqueue, negotiated: Features) {
        let (pair, kick) = (queue.index() / 2, queue.kick_file());
        let shard = &self.shards[self.shared.shard_of(pair)];
        let task = TxQueue {
            queue,
            capabilities: header::capabilities(negotiated, SEND_FEATURES),
            source: Source::new(shard.id(), Arc::clone(&self.port)),
        };
        self.transmitters.insert(pair, shard.poller().attach(task, Some(kick)));
    }

    fn attach_receiver(&mut self, queue: Virtqueue, negotiated: Features) {
        let pair = queue.index() / 2;
        let tag = kick_tag(self.port.number, pair);
        let fresh =
            self.receivers.insert(pair).then(|| RxQueue::new(pair, negotiated, &self.shared));
        self.with_receiver(pair, move |receiver, tally, cx| {
            cx.watch(queue.kick_file(), tag);
            receiver.attach(queue, fresh, cx.now, tally);
        });
    }

    /// Changes each poller's copy of the port's switch.
    fn change_addresses(&self, change: fn(&mut Switch, &gangway_switch::Port)) {
        for shard in self.shards.iter() {
            let port = Arc::clone(&self.port);
            shard.call(move |shard, _| change(&mut shard.switches[port.switch], &port.in_switch));
        }
    }

    /// Runs `action` on the poller of a pair.
    fn with_receiver<R: Send + 'static>(
        &self,
        pair: usize,
        action: impl FnOnce(&mut Receiver, &mut Tally, &mut Context<'_>) -> R + Send + 'static,
    ) -> R {
        let port = self.port.number;
        self.shards[self.shared.shard_of(pair)].call(move |shard, cx| {
            let (receiver, tally) = shard.port(port).receiver().expect("the port is a guest's");
            action(receiver, tally, cx)
        })
    }
}

impl Device for NetDevice {
    fn status(&self) -> &Arc<DeviceStatus> {
        &self.port.status
    }

    fn features(&self) -> Features {
        // The VMM serves the control queue, but cloud-hypervisor has no multiqueue unless we offer it.
        let layout =
            [VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ, VIRTIO_F_IN_ORDER];
        Features::of(&[&layout[..], &SEND_FEATURES, &RECEIVE_FEATURES].concat())
    }

    fn queue_count(&self) -> usize {
        2 * self.shared.pair_count()
    }

    fn can_announce(&self) -> bool {
        true
    }

    fn announce(&mut self, address: [u8; 6]) {
        rarp::send(address, &self.port, &self.shards[self.shared.shard_of(0)]);
    }

    fn arrive(&mut self, _: Option<u64>) -> Result<(), Box<dyn Error + Send + Sync>> {
        if std::mem::take(&mut self.is_away) {
            self.change_addresses(Switch::claim_addresses);
        }
        Ok(())
    }

    fn depart(&mut self) {
        self.is_away = true;
        self.change_addresses(Switch::release_addresses);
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
        self.shared.reset_rules();
        self.change_addresses(Switch::forget);
    }
}
