//! What a port may send, as far as the port and the frame alone decide that.

use gangway_packet::ethernet::{LOCAL_ETHER_TYPE, Tags};
use gangway_packet::{Checksum, MacAddress, Offload};

use crate::mac_table::Station;
use crate::port::Port;
use crate::refusal::Refusal;

/// The link header of a frame that has passed the filter.
pub(crate) struct Checked {
    pub(crate) source: Station,
    pub(crate) destination: Station,
    pub(crate) is_tagged: bool,
}

#[inline]
pub(crate) fn check(from: &Port, head: &[u8], offload: &Offload) -> Result<Checked, Refusal> {
    if from.is_down {
        return Err(Refusal::Down);
    }
    let (Some(tags), &[destination, source, ..]) = (Tags::parse(head), head.as_chunks().0) else {
        return Err(Refusal::Malformed);
    };
    let [destination, source] = [destination, source].map(MacAddress::new);
    if !source.is_individual() || destination == MacAddress::PAUSE {
        return Err(Refusal::Malformed);
    }
    // Whoever finishes the offloads writes from `start` on, after we have checked the frame.
    if matches!(offload.checksum, Checksum::Partial { start, .. } if usize::from(start) < tags.len)
    {
        return Err(Refusal::Malformed);
    }
    if tags.ether_type == LOCAL_ETHER_TYPE {
        return Err(Refusal::Local);
    }
    if tags.any && from.vlan.is_some() {
        return Err(Refusal::Tagged);
    }
    if from.fixed_addresses().is_some_and(|own| !own.contains(&source)) {
        return Err(Refusal::Spoofed);
    }
    if destination.is_link_control() && !from.may_send_link_local {
        return Err(Refusal::LinkLocal);
    }
    if let Some(filter) = &from.ip_filter {
        filter.check(head, &tags, [destination, source], offload)?;
    }
    let vlan = from.vlan.unwrap_or(tags.vlan);
    Ok(Checked {
        source: Station { address: source, vlan },
        destination: Station { address: destination, vlan },
        is_tagged: tags.any,
    })
}
