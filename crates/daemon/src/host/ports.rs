//! Joins ports to the host's interfaces. Each step may block.

use std::sync::Arc;

use gangway_net_backend::{
    Attachment, IfMissing, Link, NetDevice, NicUplink, Sighting, Tap, TapPort, join_bridge,
};

use super::controls::Controls;
use super::endpoint::{Endpoint, Socket};
use super::link::{LinkKeeper, TapSetup};
use super::tap_notes::{Note, TapNote};
use super::workshop::{Engine, Failure, Running, Workshop};
use crate::config::{Device, NetSpec, UplinkSpec};

impl Workshop {
    /// A wired port whose TAP is missing starts all the same, so that its guest can.
    pub(super) fn launch_port(
        &self,
        device: &Device,
        spec: &NetSpec,
        listen: impl FnOnce() -> Result<Socket, Failure>,
    ) -> Result<Running, Failure> {
        let queues = self.pollers.pollers().len().min(spec.guest.queue_pairs.into());
        let wire = device.interface().map(|(interface, _)| interface);
        let tap = match wire.map(|wire| Tap::open(wire, queues, IfMissing::Fail)).transpose() {
            Err(error) if error.is_missing() => None,
            tap => tap.map_err(|error| Failure::of(device, "tap", &error, error.is_busy()))?,
        };
        let (socket, name) = (listen()?, device.name().to_owned());
        let served = NetDevice::new(name, spec.port.clone(), spec.guest, &self.switches);
        let link = wire.map(|wire| {
            let port = TapPort::far_end(&served, Attachment::Wire(wire.clone()), &self.switches);
            port.plug(tap);
            let status = Arc::clone(port.port.status());
            let setup = TapSetup { port, queues, bridge: None, note: Note::default() };
            LinkKeeper::new(wire.clone(), status, Some(setup))
        });
        let controls = Controls::Port(served.control(), link);
        let engine = Engine::Endpoint(Endpoint::new(socket, Box::new(served)));
        Ok(Running { controls, engine, warnings: Vec::new() })
    }

    pub(super) fn launch_tap(
        &self,
        device: &Device,
        spec: &UplinkSpec,
    ) -> Result<Running, Failure> {
        let UplinkSpec { interface, bridge, .. } = spec;
        // Or each further attempt would make a TAP, and delete it again.
        if let Some(bridge) = bridge.as_ref().map(|name| interface.sibling(name))
            && Sighting::at(&bridge).is_ok_and(|it| it.link == Link::Missing)
        {
            return Err(device.blame("bridge", format!("there is no bridge {bridge}")).into());
        }
        let queues = self.pollers.pollers().len();
        let tap = Tap::open(interface, queues, self.if_missing)
            .map_err(|error| Failure::of(device, "tap", &error, error.is_busy()))?;
        let joined = bridge.iter().try_for_each(|bridge| join_bridge(interface, bridge));
        joined.map_err(|cause| device.blame("bridge", cause))?;

        let note = Note::on(interface, self.control.as_deref());
        let last = note.read();
        if last != Some(TapNote::Moved) {
            note.write(tap.is_persistent.then_some(TapNote::Present));
        }
        let has_vanished = tap.is_new && last == Some(TapNote::Present);
        let warnings = Vec::from_iter(has_vanished.then(|| {
            format!(
                "the TAP {interface} had vanished, so this is a new one; if it was moved to \
                 another namespace, give netns="
            )
        }));
        let port = TapPort::uplink(spec.name.clone(), spec.port.clone(), &self.switches);
        port.plug(Some(tap));
        let control = port.port.clone();
        let setup = TapSetup { port, queues, bridge: bridge.clone(), note };
        let link = LinkKeeper::new(interface.clone(), Arc::clone(control.status()), Some(setup));
        Ok(Running { controls: Controls::Port(control, Some(link)), engine: Engine::Tap, warnings })
    }

    pub(super) fn launch_nic(
        &self,
        device: &Device,
        spec: &UplinkSpec,
    ) -> Result<Running, Failure> {
        let UplinkSpec { name, interface, port, .. } = spec.clone();
        let uplink = NicUplink::open(name, &interface, port, &self.switches)
            .map_err(|error| Failure::of(device, "xdp", &error, error.is_busy()))?;
        let link = LinkKeeper::new(interface, Arc::clone(uplink.port.status()), None);
        let controls = Controls::Port(uplink.port.clone(), Some(link));
        Ok(Running { controls, engine: Engine::Nic(uplink), warnings: Vec::new() })
    }
}
