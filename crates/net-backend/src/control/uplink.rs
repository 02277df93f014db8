//! Ports that lead to the host or to a NIC.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gangway_poll::TaskHandle;
use gangway_session::DeviceStatus;

use super::port::{Kind, PortControl};
use super::switches::Switches;
use super::tap::TapControl;
use crate::egress::{TapWriter, XdpSockets};
use crate::forward::Egress;
use crate::ingress::{Reader, TapReader, XdpReader};
use crate::options::{PortInfo, PortOptions};
use crate::sys::{Nic, TapError, XdpError, tap};

/// Keep it for as long as the uplink is to work.
pub struct Uplink {
    pub port: PortControl,
    /// Those of a TAP are with its port.
    nic_readers: Vec<TaskHandle<Reader<XdpReader>>>,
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
        switches: &Switches,
    ) -> Result<Self, TapError> {
        let tap = tap::open(interface, switches.forwarders.len(), keep)?;
        let writers = tap.writers.into_iter().map(|file| TapWriter::new(file, tap.capabilities));
        let forwarders = Arc::clone(&switches.forwarders);
        let start = |port: &Arc<PortInfo>| {
            let read = |(forwarder, file): (_, &Arc<File>)| {
                Reader::start(TapReader::new(Arc::clone(file)), Arc::clone(file), forwarder, port)
            };
            let readers = forwarders.iter().zip(&tap.readers).map(read).collect();
            let (file, status) = (Arc::clone(&tap.readers[0]), Arc::clone(&port.status));
            Kind::Tap(Arc::new(TapControl::new(file, readers, status)))
        };
        let port = switches.add_port(connected(name), options, writers.map(Egress::Tap), start);
        Ok(Self { port, nic_readers: Vec::new(), _nic: None })
    }

    /// Takes over all receive queues of the NIC `interface`, and spreads them over the pollers.
    pub fn xdp(
        name: String,
        interface: &str,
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
        let port = switches.add_port(connected(name), options, egresses, |_| Kind::Nic);
        let start = |(queue, file)| {
            let wire = XdpReader { port: port.info.number, position: queue / forwarder_count };
            Reader::start(wire, file, &switches.forwarders[queue % forwarder_count], &port.info)
        };
        let nic_readers = files.into_iter().enumerate().map(start).collect();
        Ok(Self { port, nic_readers, _nic: Some(nic) })
    }

    pub fn remove(self, switches: &Switches) {
        self.port.tap().into_iter().for_each(TapControl::stop);
        self.nic_readers.into_iter().for_each(|reader| drop(reader.detach()));
        switches.remove_port(&self.port);
    }
}

fn connected(name: String) -> DeviceStatus {
    let status = DeviceStatus::new(name);
    status.connected.store(true, Relaxed);
    status
}
