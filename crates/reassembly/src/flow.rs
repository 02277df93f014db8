//! The held segments of one flow. They all have matching headers, and none overlaps another.

use std::ops::Range;
use std::time::Instant;

use arrayvec::ArrayVec;
use gangway_packet::Layout;

use crate::merge::{MAX_LEN, Run, Segment, headers_match};
use crate::sink::{Merged, Sink};
use crate::spool::Spooled;
use crate::{FrameSource, Pieces, Rules, Spool};

const MAX_MEMBERS: usize = Rules::MAX_SEGMENTS as usize;
/// Enough for 1 MiB of segments of 256 bytes.
const MAX_HELD_SEGMENTS: usize = 4096;

/// Counts segments as they arrive, and wraps.
type Serial = u16;

struct Held {
    segment: Segment,
    /// `None` once the segment has left, though older ones keep its room taken.
    flow: Option<u16>,
}

/// The segments of all flows, in the order of their arrival.
pub(crate) struct HeldSegments {
    spool: Spool<Held>,
    /// Full width, since a narrow store that is read back wide stalls the CPU.
    oldest: usize,
}

impl HeldSegments {
    pub(crate) fn new() -> Self {
        Self { spool: Spool::new(MAX_HELD_SEGMENTS), oldest: 0 }
    }

    #[inline]
    pub(crate) fn has_room(&self, len: usize) -> bool {
        self.spool.find_room(len).is_some()
    }

    /// The flow that has waited longest.
    #[inline]
    pub(crate) fn oldest_flow(&self) -> Option<usize> {
        self.spool.front()?.0.flow.map(usize::from)
    }

    #[inline]
    fn add<F: FrameSource + ?Sized>(
        &mut self,
        flow: usize,
        segment: Segment,
        frame: &F,
    ) -> Option<Serial> {
        let serial = self.oldest.wrapping_add(self.spool.len()) as Serial;
        self.spool.push(Held { segment, flow: Some(flow as u16) }, frame).map(|_| serial)
    }

    #[inline]
    fn position(&self, serial: Serial) -> usize {
        serial.wrapping_sub(self.oldest as Serial).into()
    }

    #[inline]
    fn get(&self, serial: Serial) -> (Segment, Range<usize>) {
        let Spooled { note, range } = &self.spool.frames[self.position(serial)];
        (note.segment, range.clone())
    }

    #[inline]
    fn is_intact(&self, serial: Serial, layout: Layout) -> bool {
        let (segment, range) = self.get(serial);
        segment.is_intact(layout, &self.spool.bytes[range])
    }

    #[inline]
    fn free(&mut self, serials: &[Serial]) {
        for &serial in serials {
            let position = self.position(serial);
            self.spool.frames[position].note.flow = None;
        }
        while self.spool.front().is_some_and(|(oldest, _)| oldest.flow.is_none()) {
            self.spool.pop();
            self.oldest = self.oldest.wrapping_add(1);
        }
    }
}

pub(crate) struct Flow {
    /// The hash of its addresses and ports.
    pub(crate) key: u64,
    pub(crate) since: Instant,
    layout: Layout,
    /// The segment that came first, which the others are measured against.
    first: Segment,
    first_headers: usize,
    /// The bytes of the stream from the lowest held to the highest, counted from `first`.
    span: Range<i32>,
    held_len: i32,
    /// A segment is pushed or short, so the sender has no more to add.
    has_end: bool,
    /// By sequence number.
    members: ArrayVec<Serial, MAX_MEMBERS>,
}

impl Flow {
    /// Holds the first segment of the flow `number`. Its checksum can wait until a second comes.
    #[inline]
    pub(crate) fn start<F: FrameSource + ?Sized>(
        (number, key): (usize, u64),
        since: Instant,
        (layout, first, frame): (Layout, Segment, &F),
        held: &mut HeldSegments,
    ) -> Option<Self> {
        let serial = held.add(number, first, frame)?;
        let len = i32::from(first.payload_len);
        Some(Self {
            key,
            since,
            layout,
            first,
            first_headers: held.get(serial).1.start,
            span: 0..len,
            held_len: len,
            has_end: false,
            members: [serial].into_iter().collect(),
        })
    }

    /// Holds a further segment, and returns whether it could.
    #[inline]
    pub(crate) fn add<F: FrameSource + ?Sized>(
        &mut self,
        number: usize,
        (layout, segment, frame): (Layout, Segment, &F),
        held: &mut HeldSegments,
    ) -> bool {
        let bytes = self.bytes_of(segment);
        let span = self.span.start.min(bytes.start)..self.span.end.max(bytes.end);
        let fits = layout == self.layout
            && layout.payload + span.len() <= MAX_LEN
            && headers_match(layout, &held.spool.bytes[self.first_headers..], frame.head())
            && (self.members.len() > 1 || held.is_intact(self.members[0], layout));
        let Some(place) = fits.then(|| self.find_gap(&bytes, held)).flatten() else {
            return false;
        };
        let Some(serial) = held.add(number, segment, frame) else { return false };
        if !held.is_intact(serial, layout) {
            held.spool.frames.pop_back();
            return false;
        }
        self.members.insert(place, serial);
        self.span = span;
        self.held_len += i32::from(segment.payload_len);
        self.has_end |= segment.is_pushed() || segment.payload_len != self.first.payload_len;
        true
    }

    #[inline]
    fn bytes_of(&self, segment: Segment) -> Range<i32> {
        let start = segment.sequence.wrapping_sub(self.first.sequence) as i32;
        start..start.saturating_add(segment.payload_len.into())
    }

    /// Where `bytes` belong among the members, unless some of them are held already.
    #[inline]
    fn find_gap(&self, bytes: &Range<i32>, held: &HeldSegments) -> Option<usize> {
        if bytes.start >= self.span.end {
            return Some(self.members.len());
        }
        let bytes_at = |serial: &Serial| self.bytes_of(held.get(*serial).0);
        let place = self.members.partition_point(|member| bytes_at(member).end <= bytes.start);
        self.members
            .get(place)
            .is_none_or(|next| bytes.end <= bytes_at(next).start)
            .then_some(place)
    }

    /// Whether waiting would gain nothing. Behind a gap even a push waits, as it would in the guest.
    #[inline]
    pub(crate) fn is_complete(&self, max_segments: u16) -> bool {
        let has_gaps = self.span.len() != self.held_len as usize;
        self.members.len() >= MAX_MEMBERS.min(max_segments.into())
            || !has_gaps
                && (self.has_end || self.first.end(self.layout) + self.span.len() > MAX_LEN)
    }

    /// Emits all that is held. Frames leave in the order in which their first segments came, so a
    /// segment that stays alone overtakes nothing.
    #[inline]
    pub(crate) fn release(&self, held: &mut HeldSegments, sink: &mut impl Sink) {
        if let [only] = self.members[..] {
            let (segment, frame) = held.get(only);
            let (offload, buffer) = (segment.offload(), &held.spool.bytes[..]);
            let tail = Pieces { buffer, ranges: &[] };
            sink.deliver(Merged { offload, segments: 1, since: self.since }, &buffer[frame], tail);
            return held.free(&[only]);
        }
        let mut runs = ArrayVec::<(usize, Run, &[Serial]), MAX_MEMBERS>::new();
        let mut rest = &self.members[..];
        while let [first, later @ ..] = rest {
            let mut run = Run::new(held.get(*first).0);
            let joined = later.iter().take_while(|&&next| run.extend(held.get(next).0)).count();
            let members;
            (members, rest) = rest.split_at(1 + joined);
            let arrivals = members.iter().map(|&member| held.position(member));
            runs.push((arrivals.min().unwrap_or(0), run, members));
        }
        runs.sort_unstable_by_key(|(arrival, ..)| *arrival);
        for (_, run, members) in &runs {
            self.emit_run(run, members, held, sink);
        }
        held.free(&self.members);
    }

    #[inline]
    fn emit_run(
        &self,
        run: &Run,
        members: &[Serial],
        held: &mut HeldSegments,
        sink: &mut impl Sink,
    ) {
        let payload = |member: &Serial| {
            let (segment, frame) = held.get(*member);
            frame.start + self.layout.payload..frame.start + segment.end(self.layout)
        };
        let mut ranges = ArrayVec::<_, MAX_MEMBERS>::new();
        ranges.extend(members[1..].iter().map(payload));
        let mut head = held.get(members[0]).1;
        if run.count > 1 {
            head.end = payload(&members[0]).end;
        }
        let offload = run.finish(self.layout, &mut held.spool.bytes[head.clone()]);
        let buffer = &held.spool.bytes[..];
        let tail = Pieces { buffer, ranges: &ranges };
        sink.deliver(
            Merged { offload, segments: run.count, since: self.since },
            &buffer[head],
            tail,
        );
    }
}
