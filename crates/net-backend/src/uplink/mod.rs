//! Ports that lead to the host or to a NIC.

mod bpf;
mod interface;
mod reader;
mod tap;
mod tap_io;
mod xdp;
mod xdp_socket;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use self::xdp::XdpError;
pub(crate) use self::xdp::XdpSockets;
use self::xdp::{Nic, XdpReader};
use gangway_session::DeviceStatus;
pub use interface::check_interface_name;
use reader::{Reader, Stopper};
pub use tap::TapError;
use tap_io::TapReader;
pub(crate) use tap_io::TapWriter;

use crate::port::{Egress, PortInfo};
use crate::{Fabric, PortHandle, PortOptions};

/// Keep it for as long as the uplink is to work.
pub struct Uplink {
    pub port: PortHandle,
    readers: Vec<Stopper>,
    _nic: Option<Nic>,
}

impl Uplink {
    /// Joins the TAP `interface` to its switch, and makes it first if it is missing. With `keep`,
    /// one that is made outlasts the daemon.
    pub fn tap(
        name: String,
        interface: &str,
        keep: bool,
        options: PortOptions,
        fabric: &mut Fabric,
    ) -> Result<Self, TapError> {
        let tap = tap::open(interface, fabric.shards.len(), keep)?;
        let writers = tap.writers.into_iter().map(|file| TapWriter::new(file, tap.capabilities));
        let port = add_port(name, options, writers.map(Egress::Tap), fabric);
        let start =
            |(shard, file)| Reader::start(TapReader::new(Arc::clone(&file)), file, shard, &port);
        let readers = fabric.shards.iter().zip(tap.readers).map(start).collect();
        Ok(Self { port: PortHandle::new(port, None, fabric), readers, _nic: None })
    }

    /// Takes over all receive queues of the NIC `interface`, and spreads them over the pollers.
    pub fn xdp(
        name: String,
        interface: &str,
        options: PortOptions,
        fabric: &mut Fabric,
    ) -> Result<Self, XdpError> {
        let (nic, sockets) = Nic::open(interface)?;
        let files: Vec<_> = sockets.iter().map(|socket| socket.file()).collect();
        let shard_count = fabric.shards.len();
        let mut groups: Vec<XdpSockets> = (0..shard_count).map(|_| XdpSockets::default()).collect();
        for (queue, socket) in sockets.into_iter().enumerate() {
            groups[queue % shard_count].add(socket);
        }
        // A poller always sends through the same queue, so that a flow stays in order.
        let egresses =
            groups.into_iter().enumerate().map(|(shard, group)| match shard % files.len() {
                own if own == shard => Egress::Xdp(group),
                other => Egress::Elsewhere(other),
            });
        let port = add_port(name, options, egresses, fabric);
        let start = |(queue, file)| {
            let wire = XdpReader { port: port.number, position: queue / shard_count };
            Reader::start(wire, file, &fabric.shards[queue % shard_count], &port)
        };
        let readers = files.into_iter().enumerate().map(start).collect();
        Ok(Self { port: PortHandle::new(port, None, fabric), readers, _nic: Some(nic) })
    }

    pub fn remove(self, fabric: &mut Fabric) {
        self.readers.into_iter().for_each(|stop| stop());
        fabric.remove_port(&self.port);
    }
}

fn add_port(
    name: String,
    options: PortOptions,
    egresses: impl Iterator<Item = Egress>,
    fabric: &mut Fabric,
) -> Arc<PortInfo> {
    let status = DeviceStatus::new(name);
    status.connected.store(true, Relaxed);
    fabric.add_port(status, options, egresses)
}
