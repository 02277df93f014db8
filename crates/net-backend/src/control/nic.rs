//! A port that leads to a NIC.

use std::sync::atomic::Ordering::Relaxed;

use gangway_poll::TaskHandle;
use gangway_session::DeviceStatus;

use super::port::{Kind, PortControl};
use super::switches::Switches;
use crate::egress::XdpSockets;
use crate::forward::Egress;
use crate::ingress::{Reader, XdpReader};
use crate::location::Location;
use crate::options::PortOptions;
use crate::sys::{Nic, XdpError};

/// Keep it for as long as the uplink is to work.
pub struct NicUplink {
    pub port: PortControl,
    readers: Vec<TaskHandle<Reader<XdpReader>>>,
    _nic: Nic,
}

impl NicUplink {
    /// Takes over all receive queues of the NIC, and spreads them over the pollers.
    pub fn open(
        name: String,
        interface: &Location,
        options: PortOptions,
        switches: &Switches,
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
        let status = DeviceStatus::new(name);
        status.connected.store(true, Relaxed);
        let port = switches.add_port(status, options, egresses, |_| Kind::Nic);
        let start = |(queue, file)| {
            let wire = XdpReader { port: port.info.number, position: queue / forwarder_count };
            Reader::start(wire, file, &switches.forwarders[queue % forwarder_count], &port.info)
        };
        let readers = files.into_iter().enumerate().map(start).collect();
        Ok(Self { port, readers, _nic: nic })
    }

    pub fn remove(self, switches: &Switches) {
        self.readers.into_iter().for_each(|reader| drop(reader.detach()));
        switches.remove_port(&self.port);
    }
}
