//! The control plane's hold on the network: it starts the shards, and adds and removes ports.

use std::io;
use std::sync::Arc;

use gangway_poll::{Pool, TaskHandle, Throttle};
use gangway_session::DeviceStatus;

use crate::lane::Lanes;
use crate::port::{Egress, Port, PortInfo};
use crate::shard::Shard;
use crate::{PortHandle, PortOptions};

pub(crate) type Shards = Arc<[TaskHandle<Shard>]>;

/// All switches of a daemon. Each comes to be with its first port.
pub struct Fabric {
    pub(crate) shards: Shards,
    /// By number, with gaps.
    ports: Vec<Option<Arc<PortInfo>>>,
    guests_so_far: usize,
}

impl Fabric {
    pub fn start(pool: &Pool) -> io::Result<Self> {
        let ends = pool.pollers().iter().zip(Lanes::mesh(pool.pollers().len())?);
        let shards = ends.map(|(poller, lanes)| {
            let bell = lanes.bell();
            poller.attach(Shard::new(lanes), Some(bell))
        });
        Ok(Self { shards: shards.collect(), ports: Vec::new(), guests_so_far: 0 })
    }

    /// Guests take turns, so that those with one queue pair each spread over the pollers too.
    pub(crate) fn next_first_shard(&mut self) -> usize {
        self.guests_so_far += 1;
        (self.guests_so_far - 1) % self.shards.len()
    }

    fn switch_number(&self, name: &str) -> usize {
        let ports = || self.ports.iter().flatten();
        let unused =
            || (0..self.ports.len()).find(|&number| ports().all(|port| port.switch != number));
        let existing = ports().find(|port| port.options.switch == name).map(|port| port.switch);
        existing.or_else(unused).unwrap_or(self.ports.len())
    }

    /// `egresses` has one way out for each shard.
    pub(crate) fn add_port(
        &mut self,
        status: DeviceStatus,
        options: PortOptions,
        egresses: impl IntoIterator<Item = Egress>,
    ) -> Arc<PortInfo> {
        let number = self.ports.iter().position(Option::is_none).unwrap_or(self.ports.len());
        let info = Arc::new(PortInfo {
            number,
            switch: self.switch_number(&options.switch),
            in_switch: options.for_switch(number),
            tx_limits: Throttle::new(options.tx.frames, options.tx.bits),
            rx_limits: Throttle::new(options.rx.frames, options.rx.bits),
            options,
            status: Arc::new(status),
            counters: Arc::default(),
        });
        self.ports.resize(self.ports.len().max(number + 1), None);
        self.ports[number] = Some(Arc::clone(&info));
        // In this order, since a shard may pass an uplink's frames on to an earlier one.
        for (shard, egress) in self.shards.iter().zip(egresses) {
            let port = Port::new(Arc::clone(&info), egress);
            shard.call(|shard, _| shard.add_port(port));
        }
        info
    }

    /// The port's queues must have stopped.
    pub fn remove_port(&mut self, port: &PortHandle) {
        let number = port.info.number;
        for shard in self.shards.iter() {
            shard.call(move |shard, _| shard.remove_port(number));
        }
        // The next port with this number must not get its frames. One round makes room in the
        // lanes, one ships what was waiting, and one unpacks that.
        for shard in self.shards.iter().cycle().take(3 * self.shards.len()) {
            shard.call(|shard, cx| shard.clear_lanes(cx.now));
        }
        self.ports[number] = None;
    }
}
