//! Holds TCP segments briefly, to hand them to a guest as one frame.
//!
//! A frame is put together in one of two places. While one flow at a time comes in order, that is the
//! receiver's own buffers, with one copy. But those are filled in order, so any other frame would cut
//! an open one short. Flows that take turns, or come out of order, wait in the coalescer's memory.

use std::hash::{BuildHasher, Hasher};
use std::time::Instant;

use foldhash::fast::RandomState;
use gangway_packet::{Capabilities, Glance, GsoKind, Layout, Offload, Packet};

use crate::flows::{Flows, MAX_FLOWS};
use crate::forecast::Forecast;
use crate::frame::FrameSource;
use crate::merge::{MAX_LEN, Segment};
use crate::open::OpenFrame;
use crate::pace::Paces;
use crate::rules::Rules;
use crate::sink::Sink;
use crate::timers::Timers;

/// Frames are opened once so many segments in a row would not have cut one short.
const CALM_SEGMENTS: u32 = 32;

#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// The coalescer has the frame's data, and delivers it now or later.
    Taken,
    /// The caller delivers the frame unchanged. Nothing of its flow is still held, and no frame is open.
    Pass,
}

/// The coalescer of one receive queue. It allocates only when it is made.
pub struct Coalescer {
    receiver: Capabilities,
    rules: Rules,
    /// With the time at which it is next looked at.
    open: Option<(OpenFrame, Instant)>,
    flows: Flows,
    timers: Timers,
    paces: Paces,
    hasher: RandomState,
    /// The key and the sequence number that would continue the last segment.
    expected: (u64, u32),
    /// Segments since the last frame that came between those of another.
    calm: u32,
}

impl Coalescer {
    pub fn new(receiver: Capabilities, rules: Rules) -> Self {
        Self {
            receiver,
            rules,
            open: None,
            flows: Flows::new(),
            timers: Timers::new(MAX_FLOWS),
            paces: Paces::new(),
            hasher: RandomState::default(),
            expected: (0, 0),
            calm: 0,
        }
    }

    /// What is held under other rules leaves first.
    #[inline]
    pub fn set_rules(&mut self, rules: Rules, sink: &mut impl Sink) {
        if rules != self.rules {
            self.flush_all(sink);
            self.rules = rules;
        }
    }

    /// Whether it would let such a frame pass at once, so that the caller need not ask.
    #[inline(always)]
    pub fn ignores(&self, glance: Glance) -> bool {
        self.is_empty() && !(glance.is_unpushed_data && self.rules.enabled)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.open.is_none() && self.flows.len() == 0
    }

    #[inline(always)]
    pub fn has_open_frame(&self) -> bool {
        self.open.is_some()
    }

    /// When to call [`flush_due`](Self::flush_due) next.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.open.iter().map(|(_, due)| *due).chain(self.timers.earliest()).min()
    }

    /// Lets the caller add [forecast](Forecast) segments to the open frame, in a loop of its own.
    /// `feed` is given the offset at which the frame goes on, unless there is none. Returns how many
    /// segments it has added.
    #[inline(always)]
    pub fn feed<S: Sink>(
        &mut self,
        now: Instant,
        sink: &mut S,
        feed: impl FnOnce(&mut Forecast, usize, &mut S),
    ) -> usize {
        let Some((open, _)) = &mut self.open else { return 0 };
        let count = open.feed(|forecast, at| feed(forecast, at, sink));
        self.note_growth(count, now, sink);
        count.into()
    }

    #[inline(always)]
    fn note_growth(&mut self, segments: u16, now: Instant, sink: &mut impl Sink) {
        let Some((open, _)) = self.open.as_ref().filter(|_| segments > 0) else { return };
        self.paces.count(open.key, segments, now);
        if open.is_complete() {
            self.close(sink);
        }
    }

    /// Takes in the next frame. Whatever must be delivered before it goes to `sink`.
    #[inline(always)]
    pub fn push<S: Sink>(
        &mut self,
        now: Instant,
        offload: Offload,
        frame: &S::Frame<'_>,
        sink: &mut S,
    ) -> Verdict {
        if self.open.as_mut().is_some_and(|(open, _)| open.extend(offload, frame, sink)) {
            self.note_growth(1, now, sink);
            return Verdict::Taken;
        }
        if !self.rules.enabled {
            return Verdict::Pass;
        }
        match Packet::parse(frame.head()) {
            Packet::Tcp(layout) if self.receiver.covers_kind(GsoKind::Tcp(layout.ip.version)) => {
                return self.push_tcp(now, offload, frame, layout, sink);
            }
            _ if self.is_empty() => return Verdict::Pass,
            Packet::Obscure => self.flush_all(sink),
            _ => self.close(sink),
        }
        self.calm = 0;
        Verdict::Pass
    }

    #[inline(never)]
    fn push_tcp<S: Sink>(
        &mut self,
        now: Instant,
        offload: Offload,
        frame: &S::Frame<'_>,
        layout: Layout,
        sink: &mut S,
    ) -> Verdict {
        let (head, was_holding) = (frame.head(), !self.is_empty());
        self.close(sink);
        let segment = Segment::inspect(frame, layout, offload)
            .filter(|segment| self.receiver.ecn || !segment.has_cwr());
        if segment.is_none() && !was_holding {
            return Verdict::Pass;
        }

        let mut hasher = self.hasher.build_hasher();
        hasher.write(&head[layout.ip.addresses()]);
        hasher.write_u32(layout.ports(head));
        let key = hasher.finish();
        if was_holding && self.comes_between(key, layout.sequence(head)) {
            self.calm = 0;
        }
        let Some(segment) = segment else {
            self.flows.find(key).into_iter().for_each(|number| self.flush(number, sink));
            return Verdict::Pass;
        };
        self.expected = (key, segment.next_sequence());
        self.calm = self.calm.saturating_add(1);
        self.paces.count(key, 1, now);
        self.hold(now, key, (layout, segment, frame), sink)
    }

    /// Whether a frame is of another flow than the last, or a neighbour out of order.
    #[inline]
    fn comes_between(&self, key: u64, sequence: u32) -> bool {
        let distance = (sequence.wrapping_sub(self.expected.1) as i32).unsigned_abs();
        key != self.expected.0 || (1..=MAX_LEN as u32).contains(&distance)
    }

    /// No frame is open.
    #[inline]
    fn hold<S: Sink>(
        &mut self,
        now: Instant,
        key: u64,
        next @ (layout, segment, frame): (Layout, Segment, &S::Frame<'_>),
        sink: &mut S,
    ) -> Verdict {
        while !self.flows.has_room(frame.total_len()) && self.flush_oldest(sink) {}
        if let Some(number) = self.flows.find(key) {
            let is_added = self.flows.add(number, next);
            if !is_added || self.flows.get(number).is_complete(self.rules.max_segments) {
                self.flush(number, sink);
            }
            if is_added {
                return Verdict::Taken;
            }
        }

        // After a push, or a frame so short that it is padded, the sender has no more to add.
        if segment.is_pushed() || segment.end(layout) != frame.total_len() {
            return Verdict::Pass;
        }
        let due = now + self.rules.hold;
        if self.calm > CALM_SEGMENTS
            && let Some(open) = OpenFrame::start(key, now, self.rules.max_segments, next, sink)
        {
            self.open = Some((open, due));
            return Verdict::Taken;
        }
        if self.flows.len() == MAX_FLOWS {
            self.flush_oldest(sink);
        }
        let Some(number) = self.flows.start(key, now, next) else { return Verdict::Pass };
        self.timers.add(number, due);
        Verdict::Taken
    }

    /// Delivers what has been held long enough.
    #[inline]
    pub fn flush_due(&mut self, now: Instant, sink: &mut impl Sink) {
        if let Some((open, due)) = self.open.as_mut().filter(|(_, due)| *due <= now) {
            match self.paces.prolong(open.key, open.since, now, self.rules, || sink.is_behind()) {
                Some(later) => *due = later,
                None => self.close(sink),
            }
        }
        if self.timers.earliest().is_some_and(|earliest| earliest <= now) {
            self.expire_flows(now, sink);
        }
    }

    fn expire_flows(&mut self, now: Instant, sink: &mut impl Sink) {
        let Self { open, flows, timers, paces, expected, rules, .. } = self;
        timers.expire(now, |number| {
            let flow = flows.get(number);
            let later = paces.prolong(flow.key, flow.since, now, *rules, || sink.is_behind());
            if later.is_none() {
                close(open, expected, sink);
                flows.release(number, sink);
            }
            later
        });
    }

    pub fn flush_all(&mut self, sink: &mut impl Sink) {
        self.close(sink);
        while self.flush_oldest(sink) {}
    }

    #[inline]
    fn close(&mut self, sink: &mut impl Sink) {
        close(&mut self.open, &mut self.expected, sink);
    }

    /// Returns whether anything was held. No frame may be open, as for `flush`.
    fn flush_oldest(&mut self, sink: &mut impl Sink) -> bool {
        self.flows.oldest().map(|oldest| self.flush(oldest, sink)).is_some()
    }

    fn flush(&mut self, number: usize, sink: &mut impl Sink) {
        self.timers.remove(number);
        self.flows.release(number, sink);
    }
}

#[inline]
fn close(open: &mut Option<(OpenFrame, Instant)>, expected: &mut (u64, u32), sink: &mut impl Sink) {
    if let Some((frame, _)) = open {
        *expected = (frame.key, frame.next_sequence());
        frame.close(sink);
        *open = None;
    }
}
