//! Ports that lead to the host or to a NIC.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_session::DeviceStatus;

use super::port::PortControl;
use super::switches::Switches;
use crate::egress::{TapWriter, XdpSockets};
use crate::forward::Egress;
use crate::ingress::{Reader, Stopper, TapReader, XdpReader};
use crate::options::{PortInfo, PortOptions};
use crate::sys::{Nic, TapError, XdpError, tap};

/// Keep it for as long as the uplink is to work.
pub struct Uplink {
    pub port: PortControl,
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
        switches: &mut Switches,
    ) -> Result<Self, TapError> {
        let tap = tap::open(interface, switches.forwarders.len(), keep)?;
        let writers = tap.writers.into_iter().map(|file| TapWriter::new(file, tap.capabilities));
        let port = add_port(name, options, writers.map(Egress::Tap), switches);
        let start = |(forwarder, file)| {
            Reader::start(TapReader::new(Arc::clone(&file)), file, forwarder, &port)
        };
        let readers = switches.forwarders.iter().zip(tap.readers).map(start).collect();
        Ok(Self { port: PortControl::new(port, None, &switches.forwarders), readers, _nic: None })
    }

    /// Takes over all receive queues of the NIC `interface`, and spreads them over the pollers.
    pub fn xdp(
        name: String,
        interface: &str,
        options: PortOptions,
        switches: &mut Switches,
    ) -> Result<Self, XdpError> {
        let (nic, sockets) = Nic::open(interface)?;
        let files: Vec<_> = sockets.iter().map(|socket| socket.file()).collect();
        let forwarder_count = switches.forwarders.len();
        let mut groups: Vec<XdpSockets> =
            (0..forwarder_count).map(|_| XdpSockets::default()).collect();
        for (queue, socket) in sockets.into_iter().enumerate() {
            groups[queue % forwarder_count].add(socket);
        }
        // A poller always sends through the same queue, so that a flow stays in order.
        let egresses = groups.into_iter().enumerate().map(|(forwarder, group)| {
            match forwarder % files.len() {
                own if own == forwarder => Egress::Xdp(group),
                other => Egress::Elsewhere(other),
            }
        });
        let port = add_port(name, options, egresses, switches);
        let start = |(queue, file)| {
            let wire = XdpReader { port: port.number, position: queue / forwarder_count };
            Reader::start(wire, file, &switches.forwarders[queue % forwarder_count], &port)
        };
        let readers = files.into_iter().enumerate().map(start).collect();
        Ok(Self {
            port: PortControl::new(port, None, &switches.forwarders),
            readers,
            _nic: Some(nic),
        })
    }

    pub fn remove(self, switches: &mut Switches) {
        self.readers.into_iter().for_each(|stop| stop());
        switches.remove_port(&self.port);
    }
}

fn add_port(
    name: String,
    options: PortOptions,
    egresses: impl Iterator<Item = Egress>,
    switches: &mut Switches,
) -> Arc<PortInfo> {
    let status = DeviceStatus::new(name);
    status.connected.store(true, Relaxed);
    switches.add_port(status, options, egresses)
}
