//! The frames in which a guest sets its own [`Rules`], and gets its answer.
//!
//! No VMM passes the net device's control queue on to a back end, so these go with the traffic.
//! docs/coalescing.md gives the format.

use std::time::Duration;

use crate::Rules;

pub const ETHER_TYPE: u16 = gangway_packet::ethernet::LOCAL_ETHER_TYPE;
/// The group address that no bridge forwards, in case the device is not ours.
const NEAREST_BRIDGE: [u8; 6] = [0x01, 0x80, 0xc2, 0, 0, 0x0e];
const DAEMON: [u8; 6] = *b"\x02gangw";
const MAGIC: [u8; 4] = *b"GANG";
const VERSION: u8 = 1;
const REQUEST: u8 = 1;
const ANSWER: u8 = 2;

/// The shortest Ethernet frame.
pub type Bytes = [u8; 60];

/// Asks for the rules that are given, and leaves the others as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub enabled: Option<bool>,
    pub max_segments: Option<u16>,
    pub hold: Option<Duration>,
}

impl Change {
    pub fn apply(self, rules: Rules) -> Rules {
        Rules {
            enabled: self.enabled.unwrap_or(rules.enabled),
            max_segments: self.max_segments.unwrap_or(rules.max_segments),
            ..self.hold.map_or(rules, |hold| rules.with_fixed_hold(hold))
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub sender: [u8; 6],
    /// Comes back in the answer.
    pub id: u32,
    /// `None` if the request is of a version, or has a field, that we do not know.
    pub change: Option<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    BeyondLimits = 1,
    NotUnderstood = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub id: u32,
    pub status: Status,
    /// Those now in force.
    pub rules: Rules,
    pub limits: Rules,
}

/// The fields up to `id` keep their places in every version.
struct Fields {
    addresses: [[u8; 6]; 2],
    version: u8,
    kind: u8,
    /// A request's mask of fields, or an answer's status.
    detail: u16,
    id: u32,
    /// The rules, and the limits.
    rules: [Rules; 2],
}

/// Cut to whole microseconds.
fn encode_time(time: Duration) -> [u8; 4] {
    u32::try_from(time.as_micros()).unwrap_or(u32::MAX).to_be_bytes()
}

fn encode_rules(rules: Rules) -> [u8; 8] {
    let ([high, low], [a, b, c, d]) = (rules.max_segments.to_be_bytes(), encode_time(rules.hold));
    [rules.enabled.into(), 0, high, low, a, b, c, d]
}

/// A sender that knows of no longest hold leaves that zero.
fn decode_rules([state, _, high, low, hold @ ..]: [u8; 8], longest_hold: [u8; 4]) -> Rules {
    let [hold, longest_hold] =
        [hold, longest_hold].map(|time| Duration::from_micros(u32::from_be_bytes(time).into()));
    Rules {
        enabled: state != 0,
        max_segments: u16::from_be_bytes([high, low]),
        hold,
        longest_hold: longest_hold.max(hold),
    }
}

impl Fields {
    fn parse(frame: &[u8]) -> Option<Self> {
        // A sender need not pad its frame.
        let mut bytes: Bytes = [0; 60];
        let len = frame.len().min(bytes.len());
        bytes[..len].copy_from_slice(&frame[..len]);
        fn at<const N: usize>(bytes: &Bytes, start: usize) -> [u8; N] {
            std::array::from_fn(|offset| bytes[start + offset])
        }
        let ours = at(&bytes, 12) == ETHER_TYPE.to_be_bytes() && at(&bytes, 14) == MAGIC;
        (ours && len >= 34).then(|| Self {
            addresses: [at(&bytes, 0), at(&bytes, 6)],
            version: bytes[18],
            kind: bytes[19],
            detail: u16::from_be_bytes(at(&bytes, 20)),
            id: u32::from_be_bytes(at(&bytes, 22)),
            rules: [(26, 42), (34, 46)]
                .map(|(rules, longest)| decode_rules(at(&bytes, rules), at(&bytes, longest))),
        })
    }

    fn encode(&self) -> Bytes {
        let rules = self.rules.map(encode_rules);
        let longest_holds = self.rules.map(|rules| encode_time(rules.longest_hold));
        let parts: [&[u8]; 8] = [
            self.addresses.as_flattened(),
            &ETHER_TYPE.to_be_bytes(),
            &MAGIC,
            &[self.version, self.kind],
            &self.detail.to_be_bytes(),
            &self.id.to_be_bytes(),
            rules.as_flattened(),
            longest_holds.as_flattened(),
        ];
        let mut bytes = parts.into_iter().flatten().copied();
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }
}

impl Request {
    pub fn encode(sender: [u8; 6], id: u32, change: Change) -> Bytes {
        let detail = u16::from(change.enabled.is_some())
            | u16::from(change.max_segments.is_some()) << 1
            | u16::from(change.hold.is_some()) << 2;
        let blank = decode_rules([0; 8], [0; 4]);
        let rules = [change.apply(blank), blank];
        let addresses = [NEAREST_BRIDGE, sender];
        Fields { addresses, version: VERSION, kind: REQUEST, detail, id, rules }.encode()
    }

    pub fn parse(frame: &[u8]) -> Option<Self> {
        let fields = Fields::parse(frame).filter(|fields| fields.kind == REQUEST)?;
        let (rules, mask) = (fields.rules[0], fields.detail);
        let change = (fields.version == VERSION && mask < 8).then(|| Change {
            enabled: (mask & 1 != 0).then_some(rules.enabled),
            max_segments: (mask & 2 != 0).then_some(rules.max_segments),
            hold: (mask & 4 != 0).then_some(rules.hold),
        });
        Some(Self { sender: fields.addresses[1], id: fields.id, change })
    }
}

impl Answer {
    pub fn encode(self, to: [u8; 6]) -> Bytes {
        let rules = [self.rules, self.limits];
        let (addresses, detail) = ([to, DAEMON], self.status as u16);
        Fields { addresses, version: VERSION, kind: ANSWER, detail, id: self.id, rules }.encode()
    }

    pub fn parse(frame: &[u8]) -> Option<Self> {
        let fields = Fields::parse(frame).filter(|fields| fields.kind == ANSWER)?;
        let status = match (fields.version, fields.detail) {
            (VERSION, 0) => Status::Done,
            (VERSION, 1) => Status::BeyondLimits,
            _ => Status::NotUnderstood,
        };
        let [rules, limits] = fields.rules;
        Some(Self { id: fields.id, status, rules, limits })
    }
}
