//! The frames of one TCP flow from station 1 to station 2, which a sender repeats.

use gangway_rig::frames::Flow;
use gangway_rig::nic::{HEADER_LEN, Header};

/// What Linux puts in a segment at an MTU of 1500.
pub const SEGMENT_LEN: usize = 1448;
/// As many as Linux puts in a large frame.
pub const MOST_SEGMENTS: usize = 44;
/// The virtio-net, Ethernet, IPv4 and TCP headers of a frame.
pub const OVERHEAD: usize = HEADER_LEN + 14 + 20 + 20;

const FLOW: Flow = Flow { ipv6: false, port: 5000 };

/// `count` frames in sequence, of so many `segments` each. A single segment has a full checksum, as
/// from a wire, and a large frame a partial one.
pub fn frames(count: usize, segments: usize) -> Vec<(Header, Vec<u8>)> {
    let len = segments * SEGMENT_LEN;
    let frame = |number: usize| {
        let bytes = number * len..(number + 1) * len;
        // A sender pushes its last, so that no receiver waits for more.
        let frame = if number + 1 == count {
            FLOW.segment(number, bytes, |tcp| tcp.psh = true)
        } else {
            FLOW.segment(number, bytes, |_| ())
        };
        if segments == 1 {
            return (Header::default(), frame);
        }
        let header = Header { gso_size: SEGMENT_LEN as u16, ..Header::large(FLOW) };
        (header, FLOW.with_partial_checksum(frame))
    };
    (0..count).map(frame).collect()
}

pub fn gigabits_a_second(bytes: usize, time: std::time::Duration) -> f64 {
    8.0 * bytes as f64 / time.as_secs_f64() / 1e9
}
