//! Holds TCP segments briefly, to hand them to a guest as one frame.

use std::time::{Duration, Instant};

use crate::packet::{Packet, Tcp};
use crate::run::{self, Candidate, Run};
use crate::{IpVersion, Offload};

/// With a buffer of 64 KiB each, this holds 1 MiB at most.
const MAX_RUNS: usize = 16;
/// How long the first segment of a run waits for the others.
const HOLD_TIME: Duration = Duration::from_micros(50);

/// A frame whose headers are in private memory, while the rest may be elsewhere.
pub trait FrameSource {
    /// The start of the frame. A segment whose headers run past this is not merged.
    fn head(&self) -> &[u8];

    fn total_len(&self) -> usize;

    /// Fills `out` from `offset` on. The offset is within the head, and the end within the frame.
    fn copy_out(&self, offset: usize, out: &mut [u8]);
}

impl FrameSource for [u8] {
    fn head(&self) -> &[u8] {
        self
    }

    fn total_len(&self) -> usize {
        self.len()
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self[offset..offset + out.len()]);
    }
}

/// A frame that was held, and is now due.
pub struct Output<'a> {
    pub offload: Offload,
    pub frame: &'a [u8],
    /// How many segments went into it.
    pub segments: u16,
}

#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// The coalescer has the frame's data, and emits it now or later.
    Taken,
    /// The caller delivers the frame unchanged. Nothing of its flow is still held.
    Pass,
}

#[derive(PartialEq, Eq)]
struct FlowKey {
    ports: [u8; 4],
    addresses: [u8; 32],
}

impl FlowKey {
    fn new(head: &[u8], layout: Tcp) -> Self {
        let mut key = Self { ports: [0; 4], addresses: [0; 32] };
        let addresses = &head[layout.ip.addresses()];
        key.ports.copy_from_slice(&head[layout.ip.transport..][..4]);
        key.addresses[..addresses.len()].copy_from_slice(addresses);
        key
    }
}

struct Held {
    key: FlowKey,
    run: Run,
    buffer: usize,
    deadline: Instant,
}

/// The coalescer of one receive queue. It allocates only when it is made.
pub struct Coalescer {
    ipv4: bool,
    ipv6: bool,
    /// Oldest first.
    held: Vec<Held>,
    /// One zeroed allocation, so that the pages of unused buffers cost nothing.
    buffers: Box<[u8]>,
    free_buffers: Vec<usize>,
}

impl Coalescer {
    /// The arguments say for which versions of IP the receiver takes merged frames.
    pub fn new(ipv4: bool, ipv6: bool) -> Self {
        Self {
            ipv4,
            ipv6,
            held: Vec::with_capacity(MAX_RUNS),
            buffers: vec![0; MAX_RUNS * run::MAX_LEN].into(),
            free_buffers: (0..MAX_RUNS).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Takes in the next frame. Whatever must be delivered before it goes to `emit`.
    #[inline]
    pub fn push<F: FrameSource + ?Sized>(
        &mut self,
        now: Instant,
        offload: Offload,
        frame: &F,
        mut emit: impl FnMut(Output<'_>),
    ) -> Verdict {
        match Packet::parse(frame.head()) {
            Packet::Tcp(layout) => return self.push_tcp(now, offload, frame, layout, emit),
            Packet::Obscure => self.flush_all(&mut emit),
            Packet::Other => {}
        }
        Verdict::Pass
    }

    fn push_tcp<F: FrameSource + ?Sized>(
        &mut self,
        now: Instant,
        offload: Offload,
        frame: &F,
        layout: Tcp,
        mut emit: impl FnMut(Output<'_>),
    ) -> Verdict {
        let wanted = match layout.ip.version {
            IpVersion::V4 => self.ipv4,
            IpVersion::V6 => self.ipv6,
        };
        if !wanted {
            return Verdict::Pass;
        }
        let key = FlowKey::new(frame.head(), layout);
        let candidate = Candidate::new(frame, layout, offload);

        if let Some(position) = self.held.iter().position(|held| held.key == key) {
            let held = &mut self.held[position];
            let buffer = buffer_at(&mut self.buffers, held.buffer);
            let joined = candidate.as_ref().is_some_and(|next| held.run.extend(next, buffer));
            if !joined || held.run.closed {
                self.flush(position, &mut emit);
            }
            if joined {
                return Verdict::Taken;
            }
        }

        let Some(first) = candidate.filter(Candidate::is_worth_holding) else {
            return Verdict::Pass;
        };
        if self.free_buffers.is_empty() {
            self.flush(0, &mut emit);
        }
        let Some(&buffer) = self.free_buffers.last() else { return Verdict::Pass };
        let Some(run) = Run::start(&first, buffer_at(&mut self.buffers, buffer)) else {
            return Verdict::Pass;
        };
        self.free_buffers.pop();
        self.held.push(Held { key, run, buffer, deadline: now + HOLD_TIME });
        Verdict::Taken
    }

    /// Emits what has been held long enough.
    #[inline]
    pub fn flush_due(&mut self, now: Instant, mut emit: impl FnMut(Output<'_>)) {
        while self.held.first().is_some_and(|oldest| oldest.deadline <= now) {
            self.flush(0, &mut emit);
        }
    }

    pub fn flush_all(&mut self, mut emit: impl FnMut(Output<'_>)) {
        while !self.held.is_empty() {
            self.flush(0, &mut emit);
        }
    }

    fn flush(&mut self, position: usize, emit: &mut impl FnMut(Output<'_>)) {
        let Held { run, buffer, .. } = self.held.remove(position);
        let (offload, frame) = run.finish(buffer_at(&mut self.buffers, buffer));
        emit(Output { offload, frame, segments: run.segments });
        self.free_buffers.push(buffer);
    }
}

fn buffer_at(buffers: &mut [u8], index: usize) -> &mut [u8] {
    &mut buffers[index * run::MAX_LEN..][..run::MAX_LEN]
}
