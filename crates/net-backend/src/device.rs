//! The virtio-net device: a switch port with pairs of receive and transmit queues.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use gangway_poll::TaskHandle;
use gangway_session::{Device, DeviceStatus, Features, Virtqueue};
use virtio_bindings::virtio_net::{VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};

use crate::header::{Capabilities, RECEIVE_FEATURES, SEND_FEATURES};
use crate::port::Port;
use crate::receive::RxQueue;
use crate::switch::kick_tag;
use crate::transmit::TxQueue;
use crate::{MacAddress, NetCounters, SwitchHandle};

pub struct NetOptions {
    pub name: String,
    pub queue_pairs: u16,
    /// The only address that the port may send from, and that no other port may.
    pub mac: Option<MacAddress>,
    pub coalesce: bool,
}

pub struct NetDevice {
    options: NetOptions,
    status: Arc<DeviceStatus>,
    counters: Arc<NetCounters>,
    switch: SwitchHandle,
    port: usize,
    transmitters: HashMap<usize, TaskHandle<TxQueue>>,
    /// The receive queues that the switch knows, with a ring or waiting for one.
    receivers: HashSet<usize>,
}

impl NetDevice {
    pub fn new(options: NetOptions, switch: SwitchHandle) -> Self {
        let counters = Arc::default();
        Self {
            status: Arc::new(DeviceStatus::new(options.name.clone(), "net")),
            port: switch.add_port(Port::new(None, Arc::clone(&counters)), options.mac),
            options,
            counters,
            switch,
            transmitters: HashMap::new(),
            receivers: HashSet::new(),
        }
    }

    pub fn counters(&self) -> Arc<NetCounters> {
        Arc::clone(&self.counters)
    }

    fn attach_transmitter(&mut self, queue: Virtqueue, negotiated: Features) {
        let (index, kick) = (queue.index(), queue.kick_file());
        let task = TxQueue {
            queue,
            capabilities: Capabilities::new(negotiated, SEND_FEATURES),
            switch: self.switch.0.id(),
            port: self.port,
        };
        self.transmitters.insert(index, self.switch.0.poller().attach(task, Some(kick)));
    }

    fn attach_receiver(&mut self, queue: Virtqueue, negotiated: Features) {
        let (port, index) = (self.port, queue.index());
        let fresh = self
            .receivers
            .insert(index)
            .then(|| RxQueue::new(index, negotiated, self.options.coalesce));
        self.switch.0.call(move |switch, cx| {
            cx.watch(queue.kick_file(), kick_tag(port, index));
            let receiver = &mut switch.port(port).receiver;
            if let Some(fresh) = fresh {
                receiver.add(fresh);
            }
            receiver.attach(queue);
        });
    }
}

impl Device for NetDevice {
    fn status(&self) -> &Arc<DeviceStatus> {
        &self.status
    }

    fn features(&self) -> Features {
        // The VMM serves the control queue, but cloud-hypervisor has no multiqueue unless we offer it.
        let layout = [VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ];
        Features::of(&[&layout[..], &SEND_FEATURES, &RECEIVE_FEATURES].concat())
    }

    fn queue_count(&self) -> usize {
        2 * usize::from(self.options.queue_pairs)
    }

    fn attach(&mut self, queue: Virtqueue, negotiated: Features) {
        match queue.index() % 2 {
            0 => self.attach_receiver(queue, negotiated),
            _ => self.attach_transmitter(queue, negotiated),
        }
    }

    fn detach(&mut self, index: usize) -> Virtqueue {
        if let Some(transmitter) = self.transmitters.remove(&index) {
            return transmitter.detach().queue;
        }
        let port = self.port;
        let queue = self.switch.0.call(move |switch, cx| {
            cx.unwatch(kick_tag(port, index));
            let port = switch.port(port);
            port.receiver.detach(index, &mut port.tally)
        });
        queue.expect("the session detaches only what it attached")
    }

    fn abandon(&mut self, index: usize) {
        let port = self.port;
        if self.receivers.remove(&index) {
            self.switch.0.call(move |switch, _| {
                let port = switch.port(port);
                port.receiver.remove(index, &mut port.tally)
            });
        }
    }

    fn disconnected(&mut self) {
        let port = self.port;
        self.switch.0.call(move |switch, _| switch.macs.forget(port));
    }
}
