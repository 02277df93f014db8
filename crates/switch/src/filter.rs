//! What a port may send, as far as the port and the frame alone decide that.

use gangway_packet::ethernet::{LOCAL_ETHER_TYPE, Tags};
use gangway_packet::{Checksum, MacAddress};

use crate::mac_table::Station;
use crate::port::Port;

/// Why a frame is not forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No station could have sent it, it is a PAUSE frame, or its offloads would change its link header.
    Malformed,
    /// It is for the daemon itself.
    Local,
    /// It has a tag, and comes from an access port.
    Tagged,
    /// Its source address is not the port's to use.
    Spoofed,
}

/// The link header of a frame that has passed the filter.
pub(crate) struct Checked {
    pub(crate) source: Station,
    pub(crate) destination: Station,
    pub(crate) is_tagged: bool,
}

#[inline]
pub(crate) fn check(from: &Port, head: &[u8], checksum: Checksum) -> Result<Checked, Refusal> {
    let (Some(tags), &[destination, source, ..]) = (Tags::parse(head), head.as_chunks().0) else {
        return Err(Refusal::Malformed);
    };
    let [destination, source] = [destination, source].map(MacAddress::new);
    if !source.is_individual() || destination == MacAddress::PAUSE {
        return Err(Refusal::Malformed);
    }
    // Whoever finishes the offloads writes from `start` on, after we have checked the frame.
    if matches!(checksum, Checksum::Partial { start, .. } if usize::from(start) < tags.len) {
        return Err(Refusal::Malformed);
    }
    if tags.ether_type == LOCAL_ETHER_TYPE {
        return Err(Refusal::Local);
    }
    if tags.any && from.vlan.is_some() {
        return Err(Refusal::Tagged);
    }
    if from.fixed_address().is_some_and(|own| own != source) {
        return Err(Refusal::Spoofed);
    }
    let vlan = from.vlan.unwrap_or(tags.vlan);
    Ok(Checked {
        source: Station { address: source, vlan },
        destination: Station { address: destination, vlan },
        is_tagged: tags.any,
    })
}
