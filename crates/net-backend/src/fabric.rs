//! The control plane's hold on the network: it starts the shards, and adds ports to them.

use std::io;
use std::sync::Arc;

use gangway_poll::{Pool, TaskHandle, Throttle};
use gangway_session::DeviceStatus;

use crate::PortOptions;
use crate::lane::Lanes;
use crate::port::{Egress, Port, PortInfo};
use crate::shard::Shard;

pub(crate) type Shards = Arc<[TaskHandle<Shard>]>;

/// All switches of a daemon. Each comes to be with its first port.
pub struct Fabric {
    pub(crate) shards: Shards,
    switches: Vec<String>,
    port_count: usize,
}

impl Fabric {
    pub fn start(pool: &Pool) -> io::Result<Self> {
        let ends = pool.pollers().iter().zip(Lanes::mesh(pool.pollers().len())?);
        let shards = ends.map(|(poller, lanes)| {
            let bell = lanes.bell();
            poller.attach(Shard::new(lanes), Some(bell))
        });
        Ok(Self { shards: shards.collect(), switches: Vec::new(), port_count: 0 })
    }

    pub(crate) fn next_port_number(&self) -> usize {
        self.port_count
    }

    /// `egresses` has one way out for each shard.
    pub(crate) fn add_port(
        &mut self,
        status: DeviceStatus,
        options: PortOptions,
        egresses: impl IntoIterator<Item = Egress>,
    ) -> Arc<PortInfo> {
        let switch = self.switches.iter().position(|name| *name == options.switch);
        let info = Arc::new(PortInfo {
            number: self.port_count,
            switch: switch.unwrap_or(self.switches.len()),
            tx_limits: Throttle::new(options.tx.frames, options.tx.bits),
            rx_limits: Throttle::new(options.rx.frames, options.rx.bits),
            options,
            status: Arc::new(status),
            counters: Arc::default(),
        });
        self.port_count += 1;
        self.switches.extend(switch.is_none().then(|| info.options.switch.clone()));
        // In this order, since a shard may pass an uplink's frames on to an earlier one.
        for (shard, egress) in self.shards.iter().zip(egresses) {
            let port = Port::new(Arc::clone(&info), egress);
            shard.call(|shard, _| shard.add_port(port));
        }
        info
    }
}
