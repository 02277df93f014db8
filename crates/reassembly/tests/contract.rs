//! The promise of coalescing: cutting a merged frame at its segment size gives back what came in.
//! The frames, with their checksums, are made by etherparse.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use etherparse::{
    EtherType, IpHeaders, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, PacketBuilder,
    TcpHeader, TcpOptionElement, VlanId,
};
use gangway_reassembly::{
    Checksum, Coalescer, NotTcp, Offload, Output, Verdict, finish_checksum, flow_hash, segment,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

#[derive(Clone, Copy, Debug)]
struct Segment {
    ipv6: bool,
    tags: u8,
    port: u16,
    sequence: u32,
    id: u16,
    len: usize,
    psh: bool,
    oddity: Option<Oddity>,
}

/// One field that differs from the flow's other segments.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Oddity {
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
    BadChecksum,
}

const ODDITIES: [Oddity; 14] = {
    use Oddity::*;
    [Mac, Vlan, Ttl, Ecn, IpFlag, Ack, Window, Timestamp, Ece, Cwr, Fin, Urg, Gap, BadChecksum]
};

impl Segment {
    fn first(ipv6: bool, tags: u8, len: usize) -> Self {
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

    fn next(self) -> Self {
        Self {
            sequence: self.sequence.wrapping_add(self.len as u32),
            id: self.id.wrapping_add(1),
            ..self
        }
    }

    fn frame(self) -> Vec<u8> {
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
            IpHeaders::Ipv6(header, Default::default())
        } else {
            let mut header =
                Ipv4Header::new(0, ttl, IpNumber::TCP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
            (header.identification, header.dont_fragment) = (self.id, !odd(Oddity::IpFlag));
            header.ecn = ecn.try_into().unwrap();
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

type Delivered = Vec<(Offload, Vec<u8>)>;

fn keep(delivered: &mut Delivered) -> impl FnMut(Output<'_>) {
    |output| delivered.push((output.offload, output.frame.to_vec()))
}

fn push(
    coalescer: &mut Coalescer,
    now: Instant,
    offload: Offload,
    frame: &[u8],
    delivered: &mut Delivered,
) {
    if coalescer.push(now, offload, frame, keep(delivered)) == Verdict::Pass {
        delivered.push((offload, frame.to_vec()));
    }
}

fn coalesce_as(offload: Offload, frames: &[Vec<u8>]) -> Delivered {
    let (mut coalescer, mut delivered) = (Coalescer::new(true, true), Vec::new());
    for frame in frames {
        push(&mut coalescer, Instant::now(), offload, frame, &mut delivered);
    }
    coalescer.flush_all(keep(&mut delivered));
    delivered
}

fn coalesce(frames: &[Vec<u8>]) -> Delivered {
    coalesce_as(Offload::default(), frames)
}

fn unchanged(frames: &[Vec<u8>]) -> Delivered {
    frames.iter().map(|frame| (Offload::default(), frame.clone())).collect()
}

fn cut_up(delivered: Delivered) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for (offload, mut frame) in delivered {
        match offload.gso {
            Some(gso) => {
                segment(&mut frame, gso.size, |piece| frames.push(piece.to_vec())).unwrap()
            }
            None => frames.push(frame),
        }
    }
    frames
}

fn stream(first: Segment, count: usize) -> Vec<Vec<u8>> {
    std::iter::successors(Some(first), |segment| Some(segment.next()))
        .take(count)
        .map(Segment::frame)
        .collect()
}

fn every_layout() -> impl Iterator<Item = Segment> {
    [false, true]
        .into_iter()
        .flat_map(|ipv6| (0..3).map(move |tags| Segment::first(ipv6, tags, 1001)))
}

#[test]
fn a_merged_frame_is_the_large_segment_that_the_sender_could_have_sent() {
    for first in every_layout() {
        let [(offload, mut merged)] = coalesce(&stream(first, 5)).try_into().unwrap();
        let (gso, Checksum::Partial { start, offset }) = (offload.gso.unwrap(), offload.checksum)
        else {
            panic!("{offload:?}")
        };
        assert_eq!((gso.size.get(), usize::from(gso.header_len)), (1001, merged.len() - 5005));
        finish_checksum(&mut merged, start, offset);
        assert_eq!(merged, Segment { len: 5005, ..first }.frame());
    }
}

#[test]
fn a_segment_that_differs_in_any_field_is_not_merged() {
    for (first, oddity) in
        every_layout().flat_map(|first| ODDITIES.map(|oddity| (first, Some(oddity))))
    {
        for pair in [
            [first, Segment { oddity, ..first.next() }],
            [Segment { oddity, ..first }, first.next()],
        ] {
            let frames = pair.map(Segment::frame);
            assert_eq!(coalesce(&frames), unchanged(&frames), "{pair:?}");
        }
    }
}

#[test]
fn ipv4_ids_must_count_up_or_stay_fixed_under_df() {
    let merged = |ids: [u16; 3], oddity| {
        let first = Segment { oddity, ..Segment::first(false, 0, 100) };
        let segments = [first, first.next(), first.next().next()];
        coalesce(&[0, 1, 2].map(|at| Segment { id: ids[at], ..segments[at] }.frame())).len()
    };
    assert_eq!(
        [[7, 8, 9], [7, 7, 7], [7, 7, 9], [7, 8, 8], [7, 9, 11]].map(|ids| merged(ids, None)),
        [1, 1, 2, 2, 3]
    );
    assert_eq!(merged([7, 7, 7], Some(Oddity::IpFlag)), 3);
}

#[test]
fn ethernet_padding_is_never_taken_for_data() {
    for len in 1..=5 {
        let padded = |segment: Segment| [segment.frame(), vec![0xee; 6 - len]].concat();
        let tiny = Segment::first(false, 0, len);
        let frames = [padded(tiny), padded(tiny.next())];
        assert_eq!(coalesce(&frames), unchanged(&frames));

        let full = Segment::first(false, 0, 500);
        let last = Segment { len, ..full.next() };
        let delivered = coalesce(&[full.frame(), padded(last)]);
        assert_eq!(delivered.len(), 1);
        assert_eq!(cut_up(delivered), [full.frame(), last.frame()]);
    }
}

#[test]
fn a_fragment_does_not_overtake_held_data() {
    let first = Segment::first(false, 0, 100);
    let mut fragment = first.next().frame();
    fragment[20] = 0x20;
    let frames = [first.frame(), fragment];
    assert_eq!(coalesce(&frames), unchanged(&frames));
}

#[test]
fn partial_checksums_merge_only_with_the_right_pseudo_header() {
    let partial = Offload { checksum: Checksum::Partial { start: 34, offset: 16 }, gso: None };
    let whole = stream(Segment::first(false, 0, 100), 2);
    assert_eq!(coalesce_as(partial, &whole).len(), 2);

    // 192.0.2.1, 192.0.2.2, protocol 6 and 120 bytes, summed by hand.
    let seeded: Vec<_> =
        whole.iter().map(|frame| [&frame[..50], &[0x84, 0x82], &frame[52..]].concat()).collect();
    let delivered = coalesce_as(partial, &seeded);
    assert_eq!(delivered.len(), 1);
    assert_eq!(cut_up(delivered), whole);
}

#[test]
fn a_push_ends_the_wait_and_nothing_waits_past_50_microseconds() {
    let (mut coalescer, mut delivered, start) =
        (Coalescer::new(true, true), Vec::new(), Instant::now());
    let first = Segment::first(false, 0, 100);
    let mut send = |segment: Segment, delivered: &mut Delivered| {
        push(&mut coalescer, start, Offload::default(), &segment.frame(), delivered)
    };
    send(Segment { psh: true, ..first }, &mut delivered);
    assert_eq!(delivered.len(), 1);
    send(first, &mut delivered);
    send(Segment { psh: true, ..first.next() }, &mut delivered);
    assert_eq!(delivered.len(), 2);
    send(first, &mut delivered);
    coalescer.flush_due(start + Duration::from_micros(49), keep(&mut delivered));
    assert_eq!(delivered.len(), 2);
    coalescer.flush_due(start + Duration::from_micros(50), keep(&mut delivered));
    assert_eq!(delivered.len(), 3);
}

#[test]
fn a_long_stream_is_merged_into_frames_of_at_most_64_kib() {
    let frames = stream(Segment::first(true, 2, 1400), 100);
    let delivered = coalesce(&frames);
    assert_eq!(
        delivered.iter().map(|(_, frame)| frame.len() / 1400).collect::<Vec<_>>(),
        [46, 46, 8]
    );
    assert_eq!(cut_up(delivered), frames);
}

#[test]
fn nothing_is_merged_for_a_version_that_the_receiver_cannot_take() {
    for ipv6 in [false, true] {
        let frame = Segment::first(ipv6, 0, 100).frame();
        let verdict = Coalescer::new(ipv6, !ipv6).push(
            Instant::now(),
            Offload::default(),
            &frame[..],
            |_| panic!(),
        );
        assert_eq!(verdict, Verdict::Pass);
    }
}

#[test]
fn cutting_puts_cwr_on_the_first_segment_and_fin_on_the_last() {
    let size = NonZeroU16::new(100).unwrap();
    for (oddity, carrier) in [(Oddity::Cwr, 0), (Oddity::Fin, 1)] {
        let first = Segment::first(false, 1, 100);
        let mut expected = [first, Segment { len: 50, ..first.next() }];
        expected[carrier].oddity = Some(oddity);
        let mut pieces = Vec::new();
        segment(&mut Segment { len: 150, oddity: Some(oddity), ..first }.frame(), size, |piece| {
            pieces.push(piece.to_vec())
        })
        .unwrap();
        assert_eq!(pieces, expected.map(Segment::frame));
    }
    let mut arp = [&[0; 12][..], &EtherType::ARP.0.to_be_bytes(), &[0; 200]].concat();
    assert_eq!(segment(&mut arp, size, |_| panic!()), Err(NotTcp));
}

#[test]
fn flows_spread_evenly_and_each_keeps_its_hash() {
    for first in every_layout() {
        let mut buckets = [0; 4];
        for port in 0..1000 {
            let hash = flow_hash(&Segment { port, ..first }.frame());
            assert_eq!(hash, flow_hash(&Segment { port, len: 3, ..first.next() }.frame()));
            buckets[hash as usize % 4] += 1;
        }
        assert!(buckets.iter().all(|count| (200..300).contains(count)), "{buckets:?}");
    }
}

/// The two spellings of a zero checksum mean the same, and cutting may change one to the other.
fn by_flow(frames: Vec<Vec<u8>>) -> HashMap<u32, Vec<Vec<u8>>> {
    let mut flows: HashMap<_, Vec<_>> = HashMap::new();
    for mut frame in frames {
        let transport = etherparse::SlicedPacket::from_ethernet(&frame).unwrap().transport;
        let Some(etherparse::TransportSlice::Tcp(tcp)) = transport else { panic!("not TCP") };
        let (port, field) = (tcp.source_port(), frame.len() - tcp.slice().len() + 16);
        if tcp.checksum() == 0xffff {
            frame[field..field + 2].fill(0);
        }
        flows.entry(port.into()).or_default().push(frame);
    }
    flows
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn every_flow_comes_out_as_it_went_in(
        flow_count in prop_oneof![1..4u16, 1..40u16],
        steps in vec(
            (
                any::<u16>(),
                prop_oneof![8 => Just(1400usize), 1 => 0..1500usize],
                prop::bool::weighted(0.05),
                prop::option::weighted(0.05, prop::sample::select(&ODDITIES[..])),
                0..6u64,
            ),
            1..300,
        ),
    ) {
        let first = |port| Segment { port, ..Segment::first(port % 2 == 1, (port % 3) as u8, 0) };
        let mut flows: Vec<_> = (0..flow_count).map(first).collect();
        let (mut coalescer, mut now) = (Coalescer::new(true, true), Instant::now());
        let (mut sent, mut delivered) = (Vec::new(), Vec::new());
        for (flow, len, psh, oddity, pause) in steps {
            let flow = &mut flows[usize::from(flow % flow_count)];
            // With no payload, the flipped bit would land in the header's options.
            *flow = Segment { len, psh, oddity: oddity.filter(|_| len > 0), ..flow.next() };
            sent.push(flow.frame());
            push(&mut coalescer, now, Offload::default(), &flow.frame(), &mut delivered);
            now += Duration::from_micros(pause);
            coalescer.flush_due(now, keep(&mut delivered));
        }
        coalescer.flush_all(keep(&mut delivered));
        prop_assert!(by_flow(cut_up(delivered)) == by_flow(sent));
    }

    #[test]
    fn a_mangled_frame_is_delivered_as_it_is(
        (ipv6, tags) in (any::<bool>(), 0..3u8),
        changes in vec((0..100usize, any::<u8>()), 0..4),
        len in 0..400usize,
        size in 1..200u16,
    ) {
        let mut frame = Segment::first(ipv6, tags, 200).frame();
        changes.into_iter().for_each(|(at, value)| frame[at] = value);
        frame.truncate(len);
        flow_hash(&frame);
        let frames = [frame.clone(), frame.clone()];
        prop_assert_eq!(coalesce(&frames), unchanged(&frames));
        let mut pieces = 0;
        let outcome = segment(&mut frame, NonZeroU16::new(size).unwrap(), |_| pieces += 1);
        prop_assert_eq!(outcome.is_ok(), pieces > 0);
    }
}
