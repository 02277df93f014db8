//! TCP segments, with their checksums, as etherparse makes them.

use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FlowLabel, Ipv6Header, Ipv6RawExtHeader,
    PacketBuilder, TcpHeader, TcpOptionElement, VlanId,
};

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub ipv6: bool,
    pub tags: u8,
    pub port: u16,
    pub sequence: u32,
    pub id: u16,
    pub len: usize,
    pub psh: bool,
    pub oddity: Option<Oddity>,
}

/// One field that differs from the flow's other segments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Oddity {
    Mac,
    Vlan,
    Ttl,
    Ecn,
    /// IPv4's DF, or IPv6's flow label.
    IpFlag,
    Ack,
    Window,
    Timestamp,
    Ece,
    Cwr,
    Fin,
    Urg,
    Gap,
    /// An IPv4 option, or an IPv6 extension header.
    IpOption,
    BadChecksum,
}

pub const ODDITIES: [Oddity; 15] = {
    use Oddity::*;
    [
        Mac,
        Vlan,
        Ttl,
        Ecn,
        IpFlag,
        Ack,
        Window,
        Timestamp,
        Ece,
        Cwr,
        Fin,
        Urg,
        Gap,
        IpOption,
        BadChecksum,
    ]
};

impl Segment {
    pub fn first(ipv6: bool, tags: u8, len: usize) -> Self {
        Self {
            ipv6,
            tags,
            port: 1,
            sequence: u32::MAX - 2000,
            id: u16::MAX - 2,
            len,
            psh: false,
            oddity: None,
        }
    }

    pub fn next(self) -> Self {
        Self {
            sequence: self.sequence.wrapping_add(self.len as u32),
            id: self.id.wrapping_add(1),
            ..self
        }
    }

    pub fn frame(self) -> Vec<u8> {
        let odd = |oddity| self.oddity == Some(oddity);
        let (ttl, ecn) = (64 - u8::from(odd(Oddity::Ttl)), 2 + u8::from(odd(Oddity::Ecn)));
        let ip = if self.ipv6 {
            let flow_label = Ipv6FlowLabel::try_new(odd(Oddity::IpFlag).into()).unwrap();
            let header = Ipv6Header {
                traffic_class: ecn,
                flow_label,
                hop_limit: ttl,
                source: [1; 16],
                destination: [2; 16],
                ..Default::default()
            };
            let padding = Ipv6RawExtHeader::new_raw(IpNumber::TCP, &[1, 4, 0, 0, 0, 0]).unwrap();
            let hop_by_hop_options = odd(Oddity::IpOption).then_some(padding);
            IpHeaders::Ipv6(header, Ipv6Extensions { hop_by_hop_options, ..Default::default() })
        } else {
            let mut header =
                Ipv4Header::new(0, ttl, IpNumber::TCP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
            (header.identification, header.dont_fragment) = (self.id, !odd(Oddity::IpFlag));
            header.ecn = ecn.try_into().unwrap();
            if odd(Oddity::IpOption) {
                header.options = [1; 4].into();
            }
            IpHeaders::Ipv4(header, Default::default())
        };
        let sequence = self.sequence.wrapping_add(odd(Oddity::Gap).into());
        let mut tcp = TcpHeader::new(self.port, 80, sequence, 500 + u16::from(odd(Oddity::Window)));
        (tcp.ack, tcp.acknowledgment_number, tcp.psh) = (true, odd(Oddity::Ack).into(), self.psh);
        [tcp.ece, tcp.cwr, tcp.fin, tcp.urg] =
            [Oddity::Ece, Oddity::Cwr, Oddity::Fin, Oddity::Urg].map(odd);
        if self.tags > 0 || odd(Oddity::Timestamp) {
            tcp.set_options(&[TcpOptionElement::Timestamp(odd(Oddity::Timestamp).into(), 9)])
                .unwrap();
        }

        let link = PacketBuilder::ethernet2(
            [2, 0, 0, 0, 0, 1 + u8::from(odd(Oddity::Mac))],
            [2, 0, 0, 0, 0, 9],
        );
        let vlan = VlanId::try_new(5 + u16::from(odd(Oddity::Vlan))).unwrap();
        let builder = match self.tags.max(odd(Oddity::Vlan).into()) {
            0 => link.ip(ip),
            1 => link.single_vlan(vlan).ip(ip),
            _ => link.double_vlan(VlanId::try_new(7).unwrap(), vlan).ip(ip),
        };
        let payload: Vec<u8> =
            (0..self.len as u32).map(|at| (sequence.wrapping_add(at) % 251) as u8).collect();
        let mut frame = Vec::new();
        builder.tcp_header(tcp).write(&mut frame, &payload).unwrap();
        *frame.last_mut().unwrap() ^= u8::from(odd(Oddity::BadChecksum));
        frame
    }
}

pub fn segments(first: Segment, count: usize) -> Vec<Segment> {
    std::iter::successors(Some(first), |segment| Some(segment.next())).take(count).collect()
}

pub fn stream(first: Segment, count: usize) -> Vec<Vec<u8>> {
    segments(first, count).into_iter().map(Segment::frame).collect()
}

pub fn every_layout() -> impl Iterator<Item = Segment> {
    [false, true]
        .into_iter()
        .flat_map(|ipv6| (0..3).map(move |tags| Segment::first(ipv6, tags, 1001)))
}
