//! A receiver that keeps a record of its frames, and may starve, lag, or scribble over its buffers.

use std::ops::Range;
use std::time::{Duration, Instant};

use gangway_packet::Offload;
use gangway_packet::checksum::sum;
use gangway_reassembly::{Merged, Pieces, Sink};

pub type Delivered = Vec<(Offload, Vec<u8>)>;

/// What a hostile guest writes over its open frame.
pub const SCRIBBLE: u8 = 0xfe;

pub struct Guest {
    pub now: Instant,
    pub delivered: Delivered,
    /// How long the first segment of each held frame has waited.
    pub holds: Vec<Duration>,
    /// The frames that were put together in its buffers.
    pub in_place: usize,
    /// The bytes that its buffers have room for.
    pub room: usize,
    pub is_behind: bool,
    pub scribbles: bool,
    /// `None` once another frame has taken its place.
    open: Option<Vec<u8>>,
}

impl Guest {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            delivered: Vec::new(),
            holds: Vec::new(),
            in_place: 0,
            room: usize::MAX,
            is_behind: false,
            scribbles: false,
            open: None,
        }
    }

    pub fn receive(&mut self, offload: Offload, frame: Vec<u8>) {
        self.open = None;
        self.delivered.push((offload, frame));
    }
}

impl Sink for Guest {
    type Frame<'a> = [u8];

    fn deliver(&mut self, merged: Merged, head: &[u8], tail: Pieces<'_>) {
        self.holds.push(self.now - merged.since);
        let parts: Vec<_> = [head].into_iter().chain(tail.iter()).collect();
        self.receive(merged.offload, parts.concat());
    }

    fn open(&mut self) {
        self.open = Some(Vec::new());
    }

    fn append(
        &mut self,
        at: usize,
        segment: &[u8],
        payload: Range<usize>,
        needs_sum: bool,
    ) -> Option<u16> {
        let buffers = self.open.as_mut().expect("another frame has overwritten the open one");
        if at + payload.len() > self.room {
            return None;
        }
        buffers.resize(at, SCRIBBLE);
        buffers.extend(&segment[payload.clone()]);
        if self.scribbles {
            buffers.fill(SCRIBBLE);
        }
        Some(if needs_sum { sum(0, &segment[payload]) } else { 0 })
    }

    fn close(&mut self, merged: Merged, headers: &[u8], len: usize) {
        let buffers = self.open.take().expect("another frame has overwritten the open one");
        self.in_place += 1;
        self.holds.push(self.now - merged.since);
        self.receive(merged.offload, [headers, &buffers[headers.len()..len]].concat());
    }

    fn is_behind(&self) -> bool {
        self.is_behind
    }
}

/// Takes every frame, and allocates nothing.
#[derive(Default)]
pub struct Void {
    pub merged: usize,
}

impl Sink for Void {
    type Frame<'a> = [u8];

    fn deliver(&mut self, merged: Merged, _: &[u8], _: Pieces<'_>) {
        self.merged += usize::from(merged.segments > 1);
    }

    fn open(&mut self) {}

    fn append(&mut self, _: usize, segment: &[u8], payload: Range<usize>, _: bool) -> Option<u16> {
        Some(sum(0, &segment[payload]))
    }

    fn close(&mut self, merged: Merged, headers: &[u8], _: usize) {
        self.deliver(merged, headers, Pieces::default());
    }

    fn is_behind(&self) -> bool {
        false
    }
}
