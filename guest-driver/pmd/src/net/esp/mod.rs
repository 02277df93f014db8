//! IPsec ESP in transport mode, for IPv4.

mod association;
mod replay;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

pub use association::Association;
use association::OVERHEAD;
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet};

use super::{BATCH, ETHERNET_HEADER_LEN, Frame, Link, MAX_FRAME_LEN, check_len};
use crate::{Error, Result};

const ARP_FRAME_LEN: usize = ETHERNET_HEADER_LEN + 28;
const IP_HEADER_LEN: usize = 20;

struct Peer {
    outbound: Association,
    inbound: Association,
}

/// Encrypts each packet in the caller's thread and in private memory. Only ARP passes in the clear.
///
/// Packets for any other address than a peer's are an error. Those that arrive unprotected, forged or
/// for a second time are dropped.
pub struct Esp<L> {
    link: L,
    peers: BTreeMap<Ipv4Addr, Peer>,
    scratch: Box<Frame>,
    dropped: u64,
}

impl<L: Link> Esp<L> {
    /// It begins with no peers.
    pub fn new(link: L) -> Self {
        Self { link, peers: BTreeMap::new(), scratch: Box::new([0; MAX_FRAME_LEN]), dropped: 0 }
    }

    /// Adds a peer, or replaces its keys.
    pub fn set_peer(
        &mut self,
        address: Ipv4Addr,
        outbound: Association,
        inbound: Association,
    ) -> Result<()> {
        if outbound.spi == inbound.spi {
            // If they had the same key too, the host could send our own packets back to us.
            return Err(Error::Invalid("the two directions must differ in their SPI"));
        }
        self.peers.insert(address, Peer { outbound, inbound });
        Ok(())
    }

    /// How many frames have arrived and been dropped.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Returns the length of what is left.
    fn open(&mut self, frame: &mut [u8]) -> Option<usize> {
        if is_arp(frame) {
            return Some(frame.len());
        }
        let packet =
            whole_packet(frame).filter(|packet| packet.next_header() == IpProtocol::IpSecEsp)?;
        let (peer, start, end) = (packet.src_addr(), header_end(&packet), packet_end(&packet));
        let (protocol, len) = self.peers.get_mut(&peer)?.inbound.open(&mut frame[start..end])?;
        let protocol =
            Some(protocol.into()).filter(|&protocol| protocol != IpProtocol::Ipv6NoNxt)?;
        relabel(&mut frame[..start + len], protocol);
        Some(start + len)
    }
}

impl<L: Link> Link for Esp<L> {
    fn mtu(&self) -> usize {
        // ESP pads to four bytes, so this much needs no padding.
        (self.link.mtu() & !3).saturating_sub(OVERHEAD).max(IP_HEADER_LEN)
    }

    fn can_send(&mut self) -> Result<bool> {
        self.link.can_send()
    }

    fn send(&mut self, frame: &[u8]) -> Result<bool> {
        check_len(frame)?;
        if is_arp(frame) {
            // Whatever follows in the caller's buffer is not meant for the host.
            return self.link.send(&frame[..ARP_FRAME_LEN]);
        }
        let packet = whole_packet(frame).ok_or(Error::Unprotected)?;
        let peer = self.peers.get_mut(&packet.dst_addr()).ok_or(Error::Unprotected)?;
        if !self.link.can_send()? {
            return Ok(false);
        }
        let (start, end) =
            (header_end(&packet), MAX_FRAME_LEN.min(ETHERNET_HEADER_LEN + self.link.mtu()));
        let room = &mut self.scratch[start..end.max(start)];
        let len =
            start + peer.outbound.seal(packet.next_header().into(), packet.payload(), room)?;
        self.scratch[..start].copy_from_slice(&frame[..start]);
        relabel(&mut self.scratch[..len], IpProtocol::IpSecEsp);
        self.link.send(&self.scratch[..len])
    }

    fn flush(&mut self) -> Result<()> {
        self.link.flush()
    }

    fn receive(&mut self, frame: &mut Frame) -> Result<Option<usize>> {
        for _ in 0..BATCH {
            let Some(len) = self.link.receive(frame)? else { break };
            match self.open(&mut frame[..len]) {
                None => self.dropped += 1,
                opened => return Ok(opened),
            }
        }
        Ok(None)
    }
}

fn is_arp(frame: &[u8]) -> bool {
    frame.len() >= ARP_FRAME_LEN
        && EthernetFrame::new_unchecked(frame).ethertype() == EthernetProtocol::Arp
}

/// An IPv4 packet that is no fragment.
fn whole_packet(frame: &[u8]) -> Option<Ipv4Packet<&[u8]>> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
    let is_ipv4 = frame.ethertype() == EthernetProtocol::Ipv4 && packet.version() == 4;
    let is_whole = !packet.more_frags() && packet.frag_offset() == 0;
    (is_ipv4 && is_whole && usize::from(packet.header_len()) >= IP_HEADER_LEN).then_some(packet)
}

fn header_end(packet: &Ipv4Packet<&[u8]>) -> usize {
    ETHERNET_HEADER_LEN + usize::from(packet.header_len())
}

fn packet_end(packet: &Ipv4Packet<&[u8]>) -> usize {
    ETHERNET_HEADER_LEN + usize::from(packet.total_len())
}

/// Makes the IP header fit a new payload, which ends with the frame.
fn relabel(frame: &mut [u8], protocol: IpProtocol) {
    let len = frame.len() - ETHERNET_HEADER_LEN;
    let mut packet = Ipv4Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]);
    packet.set_next_header(protocol);
    packet.set_total_len(len as u16);
    packet.fill_checksum();
}
