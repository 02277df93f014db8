//! Decides whose task gets a poller's next turn. There is no I/O here, and no clock.
//!
//! This is start-time fair queueing. Each tenant has a *tag*: the time that it has been served for,
//! divided by its weight. Tenants that had work at their last turn stand in a line by their tags, and
//! the lowest is served. The others may have work at any moment, and only a turn can show it. They
//! are below their share, so they are looked at first, a bounded number in each round.
//!
//! In a crowd a share is tiny, and even one request at a time can exceed it. So a small part of the
//! time is kept *spare*, for tenants that have no backlog.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::time::Duration;

use slab::Slab;

use crate::account::TenantId;

/// How much time a tenant can save up. It covers the gaps of one that waits for its own answers.
const CREDIT: Duration = Duration::from_micros(500);
/// A turn that takes longer has mostly lost its CPU, which is no reason to make its tenant wait.
const MAX_CHARGE: Duration = Duration::from_micros(250);
/// The most turns of a round that go to tenants without work, in all and to each.
const LOOKS: usize = 32;
const LOOKS_FOR_TENANT: usize = 4;
/// With this many tenants in the line, one part in so many of their time is kept spare.
const CROWD: usize = 16;
const SPARE_PART: u32 = 32;
/// Tags are this much finer than nanoseconds, so that a large weight rounds nothing away.
const SCALE: u64 = 1 << 10;

type Tag = u128;

/// A tenant, among those of one poller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seat(usize);

struct Tenant {
    id: TenantId,
    tag: Tag,
    /// Its tasks on this poller, parked or not.
    members: usize,
    /// Those that want turns, which they get one after the other.
    tasks: VecDeque<usize>,
    /// It is in the line, among the idle, or being visited.
    is_listed: bool,
    /// Its last visit found no work.
    was_idle: bool,
}

#[derive(Default)]
pub(crate) struct Fair {
    tenants: Slab<Tenant>,
    seats: HashMap<TenantId, Seat>,
    /// A tag here may be lower than its tenant's, which has been charged since.
    line: BinaryHeap<Reverse<(Tag, Seat)>>,
    idle: VecDeque<Seat>,
    /// The highest tag that has reached the head of the line.
    clock: Tag,
    spare: Duration,
    /// The tenant whose tasks are being tried, and how many more of them.
    visit: Option<(Seat, usize)>,
    /// What is left of this round: visits to the idle, turns for those, and turns for the line.
    idle_visits: usize,
    idle_looks: usize,
    line_looks: usize,
}

impl Fair {
    /// Counts a task as the tenant's, so that parking it forgives the tenant nothing.
    pub(crate) fn join(&mut self, id: TenantId) -> Seat {
        let seat = *self.seats.entry(id).or_insert_with(|| {
            let tenant = Tenant {
                id,
                tag: 0,
                members: 0,
                tasks: VecDeque::new(),
                is_listed: false,
                was_idle: true,
            };
            Seat(self.tenants.insert(tenant))
        });
        self.tenants[seat.0].members += 1;
        seat
    }

    /// The task must not be waiting for a turn.
    pub(crate) fn leave(&mut self, seat: Seat) {
        self.tenants[seat.0].members -= 1;
        self.forget_if_gone(seat);
    }

    /// Has a task wait for one turn.
    #[inline]
    pub(crate) fn enqueue(&mut self, seat: Seat, task: usize) {
        let tenant = &mut self.tenants[seat.0];
        tenant.tasks.push_back(task);
        if !std::mem::replace(&mut tenant.is_listed, true) {
            // It has been woken, and so is likelier to have work than the other idle ones.
            self.idle.push_front(seat);
        }
    }

    /// A round lasts until a turn finds work, or [`next_task`](Self::next_task) has no more.
    #[inline]
    pub(crate) fn begin_round(&mut self) {
        (self.idle_visits, self.idle_looks, self.line_looks) = (self.idle.len(), LOOKS, LOOKS);
    }

    /// To ask again is to say that the last task had no work. Otherwise, call [`end_round`](Self::end_round).
    #[inline]
    pub(crate) fn next_task(&mut self) -> Option<usize> {
        loop {
            if let Some((seat, left)) = self.visit.take() {
                if left > 0
                    && let Some(task) = self.tenants[seat.0].tasks.pop_front()
                {
                    self.visit = Some((seat, left - 1));
                    return Some(task);
                }
                self.relist(seat, false);
            }
            self.visit = Some(self.visit_idle().or_else(|| self.visit_line())?);
        }
    }

    #[inline]
    fn visit_idle(&mut self) -> Option<(Seat, usize)> {
        while self.idle_visits > 0 && self.idle_looks > 0 {
            self.idle_visits -= 1;
            let seat = self.idle.pop_front()?;
            let Tenant { tag, tasks, .. } = &self.tenants[seat.0];
            if *tag > self.clock && !self.has_spare() {
                self.line.push(Reverse((*tag, seat)));
                continue;
            }
            let looks = tasks.len().min(LOOKS_FOR_TENANT);
            self.idle_looks = self.idle_looks.saturating_sub(looks);
            return Some((seat, looks));
        }
        None
    }

    #[inline]
    fn visit_line(&mut self) -> Option<(Seat, usize)> {
        while self.line_looks > 0 {
            let Reverse((listed_tag, seat)) = self.line.pop()?;
            let Tenant { tag, tasks, .. } = &self.tenants[seat.0];
            if *tag > listed_tag {
                self.line.push(Reverse((*tag, seat)));
                continue;
            }
            self.clock = self.clock.max(*tag);
            let looks = tasks.len().min(LOOKS);
            self.line_looks = self.line_looks.saturating_sub(looks);
            return Some((seat, looks));
        }
        None
    }

    /// The last task has had work, which took `time`.
    #[inline]
    pub(crate) fn end_round(&mut self, time: Duration, weight: u32) {
        if let Some((seat, _)) = self.visit.take() {
            // Only spare time lets a tenant go ahead of the clock.
            if self.tenants[seat.0].tag > self.clock {
                self.spare = self.spare.saturating_sub(time);
            } else {
                self.spare = (self.spare + time / SPARE_PART).min(CREDIT);
                self.advance(seat, time, weight);
            }
            self.relist(seat, true);
        }
    }

    /// It must cover any turn.
    #[inline]
    fn has_spare(&self) -> bool {
        self.line.len() >= CROWD && self.spare >= MAX_CHARGE
    }

    /// For work that was done on a tenant's behalf, outside its turns.
    pub(crate) fn charge(&mut self, id: TenantId, time: Duration, weight: u32) {
        if let Some(&seat) = self.seats.get(&id) {
            self.advance(seat, time, weight);
        }
    }

    #[inline]
    fn advance(&mut self, seat: Seat, time: Duration, weight: u32) {
        let scaled = |time: Duration| Tag::from(time.as_nanos() as u64 * SCALE / u64::from(weight));
        let tag = &mut self.tenants[seat.0].tag;
        *tag = (*tag).max(self.clock.saturating_sub(scaled(CREDIT))) + scaled(time.min(MAX_CHARGE));
    }

    #[inline]
    fn relist(&mut self, seat: Seat, had_work: bool) {
        let (has_spare, tenant) = (self.has_spare(), &mut self.tenants[seat.0]);
        // One more look shows whether it has a backlog.
        let may_be_done = std::mem::replace(&mut tenant.was_idle, !had_work) && has_spare;
        if tenant.tasks.is_empty() {
            tenant.is_listed = false;
            self.forget_if_gone(seat);
        } else if had_work && !may_be_done {
            self.line.push(Reverse((tenant.tag, seat)));
        } else {
            self.idle.push_back(seat);
        }
    }

    fn forget_if_gone(&mut self, seat: Seat) {
        if let Tenant { members: 0, is_listed: false, id, .. } = self.tenants[seat.0] {
            self.seats.remove(&id);
            self.tenants.remove(seat.0);
        }
    }
}
