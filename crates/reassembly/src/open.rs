//! The frame that grows in its receiver's own buffers, a segment at a time and only in order.
//!
//! Its headers stay here until it is closed, so nothing is ever decided by what the receiver can change.

use std::time::Instant;

use gangway_packet::{Layout, Offload};

use crate::forecast::Forecast;
use crate::frame::FrameSource;
use crate::merge::{MAX_HEADERS_LEN, MAX_LEN, Run, Segment, headers_match};
use crate::sink::{Merged, Sink};

pub(crate) struct OpenFrame {
    /// The hash of its addresses and ports.
    pub(crate) key: u64,
    pub(crate) since: Instant,
    layout: Layout,
    run: Run,
    /// Of the first segment.
    headers: [u8; MAX_HEADERS_LEN],
    len: usize,
    max_segments: u16,
    forecast: Option<Forecast>,
}

impl OpenFrame {
    /// `None` if the sink has no room, or the segment's checksum is bad.
    pub(crate) fn start<S: Sink>(
        key: u64,
        since: Instant,
        max_segments: u16,
        (layout, first, frame): (Layout, Segment, &S::Frame<'_>),
        sink: &mut S,
    ) -> Option<Self> {
        sink.open();
        if !place(layout.payload, (layout, first, frame), sink) {
            return None;
        }
        let mut headers = [0; MAX_HEADERS_LEN];
        headers[..layout.payload].copy_from_slice(&frame.head()[..layout.payload]);
        let (run, len) = (Run::new(first), first.end(layout));
        let mut open = Self { key, since, layout, run, headers, len, max_segments, forecast: None };
        open.look_ahead(first, frame.head());
        Some(open)
    }

    #[inline]
    fn look_ahead(&mut self, last: Segment, head: &[u8]) {
        let (id_step, left) = (self.run.id_step(self.layout.ip.version), self.room_for());
        self.forecast =
            (left > 0).then(|| Forecast::after((self.layout, last, head), id_step, left)).flatten();
    }

    /// How many full segments could still join.
    #[inline]
    fn room_for(&self) -> u16 {
        let by_len = ((MAX_LEN - self.len) as u16).checked_div(self.run.segment_len() as u16);
        let by_count = self.max_segments.saturating_sub(self.run.count);
        by_len.filter(|_| !self.run.has_ended()).map_or(0, |by_len| by_len.min(by_count))
    }

    /// Has `feed` put forecast segments at the frame's end, whose offset it is given. Returns how many.
    #[inline(always)]
    pub(crate) fn feed(&mut self, feed: impl FnOnce(&mut Forecast, usize)) -> u16 {
        let Some(forecast) = &mut self.forecast else { return 0 };
        let before = forecast.left();
        feed(forecast, self.len);
        let count = before - forecast.left();
        self.len += count * forecast.payload_len();
        self.run.repeat(count as u16, self.run.id_step(self.layout.ip.version));
        count as u16
    }

    /// Appends `frame` if it is the next segment, and returns whether it did.
    #[inline(always)]
    pub(crate) fn extend<S: Sink>(
        &mut self,
        offload: Offload,
        frame: &S::Frame<'_>,
        sink: &mut S,
    ) -> bool {
        let count = self.feed(|forecast, at| {
            if let Some(glimpse) = frame.head().first_chunk().filter(|_| offload.gso.is_none())
                && forecast.matches(glimpse, frame.total_len(), offload.checksum)
                && let payload = (forecast.headers_len()..frame.total_len())
                && let Some(sum) = sink.append(at, frame, payload, forecast.needs_sum())
            {
                let _ = forecast.accept(glimpse, sum);
            }
        });
        count > 0 || self.extend_with_any(offload, frame, sink)
    }

    #[inline(never)]
    fn extend_with_any<S: Sink>(
        &mut self,
        offload: Offload,
        frame: &S::Frame<'_>,
        sink: &mut S,
    ) -> bool {
        let (layout, head) = (self.layout, frame.head());
        // All that a parser would look at is the same, so this layout is the segment's too.
        if head.len() < layout.payload || !headers_match(layout, &self.headers, head) {
            return false;
        }
        let Some(segment) = Segment::inspect(frame, layout, offload) else { return false };
        let len = self.len + usize::from(segment.payload_len);
        if len > MAX_LEN
            || !self.run.is_continued_by(segment)
            || !place(self.len, (layout, segment, frame), sink)
        {
            return false;
        }
        self.run.push(segment);
        self.len = len;
        self.look_ahead(segment, head);
        true
    }

    /// Whether no further segment could join.
    #[inline(always)]
    pub(crate) fn is_complete(&self) -> bool {
        self.run.count >= self.max_segments
            || self.run.has_ended()
            || self.len + self.run.segment_len() > MAX_LEN
    }

    pub(crate) fn next_sequence(&self) -> u32 {
        self.run.next_sequence()
    }

    pub(crate) fn close(&mut self, sink: &mut impl Sink) {
        let headers = &mut self.headers[..self.layout.payload];
        let offload = self.run.finish(self.layout, headers);
        sink.close(
            Merged { offload, segments: self.run.count, since: self.since },
            headers,
            self.len,
        );
    }
}

/// Returns whether the payload is now at `at`, and intact. If not, the frame does not grow over it.
#[inline(always)]
fn place<S: Sink>(
    at: usize,
    (layout, segment, frame): (Layout, Segment, &S::Frame<'_>),
    sink: &mut S,
) -> bool {
    let (payload, needs_sum) = (layout.payload..segment.end(layout), segment.is_unverified());
    sink.append(at, frame, payload, needs_sum)
        .is_some_and(|sum| !needs_sum || segment.adds_up(layout, frame.head(), sum))
}
