//! Shows every switch on the way where a guest is after its migration.

use std::sync::Arc;

use gangway_packet::Offload;
use gangway_poll::TaskHandle;

use crate::forward::Forwarder;
use crate::frame::Frame;
use crate::ingress::Sender;
use crate::options::PortInfo;

/// The EtherType, and the start of a request for an Ethernet station's IPv4 address (RFC 903).
const REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 0x08, 0, 6, 4, 0, 3];
const SHORTEST_FRAME_LEN: usize = 60;

/// The frame goes in as one of the guest's own, under the port's address, VLAN and rate.
pub(super) fn send(address: [u8; 6], port: &Arc<PortInfo>, forwarder: &TaskHandle<Forwarder>) {
    let mut frame = [&[0xff; 6][..], &address, &REQUEST, &address, &[0; 4], &address].concat();
    frame.resize(SHORTEST_FRAME_LEN, 0);
    let mut sender = Sender::new(forwarder.id(), Arc::clone(port));
    forwarder.call(move |forwarder, cx| {
        if sender.may_send(Some(frame.len()), cx.now)
            && let Some(mut ingress) = sender.begin_in(forwarder, cx.now)
        {
            ingress.take(Some(&Frame::private(Offload::default(), &frame)));
            while ingress.has_leftover() {
                ingress.carry_on();
            }
            ingress.finish();
        }
    });
}
