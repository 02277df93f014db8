//! When each held flow is next looked at.

use std::time::Instant;

/// A plain list, since flows are few and mostly leave before their time.
pub(crate) struct Timers {
    /// Each with its flow's number.
    entries: Vec<(Instant, usize)>,
    /// By flow.
    positions: Box<[usize]>,
    /// No entry is due sooner.
    earliest: Option<Instant>,
}

impl Timers {
    /// For flows with numbers below `count`.
    pub(crate) fn new(count: usize) -> Self {
        Self {
            entries: Vec::with_capacity(count),
            positions: vec![0; count].into(),
            earliest: None,
        }
    }

    #[inline]
    pub(crate) fn earliest(&self) -> Option<Instant> {
        self.earliest
    }

    #[inline]
    pub(crate) fn add(&mut self, flow: usize, due: Instant) {
        self.positions[flow] = self.entries.len();
        self.entries.push((due, flow));
        self.earliest = Some(self.earliest.map_or(due, |earliest| earliest.min(due)));
    }

    #[inline]
    pub(crate) fn remove(&mut self, flow: usize) {
        let position = self.positions[flow];
        self.entries.swap_remove(position);
        if let Some(&(_, moved)) = self.entries.get(position) {
            self.positions[moved] = position;
        }
        if self.entries.is_empty() {
            self.earliest = None;
        }
    }

    /// Passes `visit` each flow that is due. It returns the flow's next time, or `None` to remove it.
    pub(crate) fn expire(&mut self, now: Instant, mut visit: impl FnMut(usize) -> Option<Instant>) {
        let mut kept = 0;
        self.entries.retain_mut(|(due, flow)| {
            if *due <= now {
                let Some(later) = visit(*flow) else { return false };
                *due = later;
            }
            self.positions[*flow] = kept;
            kept += 1;
            true
        });
        self.earliest = self.entries.iter().map(|(due, _)| *due).min();
    }
}
