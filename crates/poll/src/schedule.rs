//! A poller's tasks, and which of them get turns.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::doorbell::Doorbell;
use crate::reactor::Reactor;
use crate::{Context, Spin, Task};

/// The longest that a backlogged task goes without a turn.
const DOZE: Duration = Duration::from_millis(2);
/// Until then it is polled, since a driver answers completions with new requests.
const REFILL: Duration = Duration::from_micros(50);

pub(crate) type Recipient = Box<dyn FnOnce(Box<dyn Task>) + Send>;

struct Slot {
    /// `None` while the task runs.
    task: Option<Box<dyn Task>>,
    is_parked: bool,
    last_work: Instant,
    /// How long it is polled after that.
    budget: Duration,
    /// Set while the task is in `alarms`.
    alarm: Option<Instant>,
    /// Set once the task is wanted back.
    recipient: Option<Recipient>,
}

pub(crate) struct Schedule {
    slots: Slab<Slot>,
    /// The tasks that are not parked. The others cost a round nothing.
    active: Vec<usize>,
    /// The parked tasks that want a turn at some time.
    alarms: BTreeSet<(Instant, usize)>,
    pub(crate) doorbell: Arc<Doorbell>,
    /// Empty, and kept for its capacity.
    woken: Vec<usize>,
    spin: Spin,
}

impl Schedule {
    pub(crate) fn new(doorbell: Arc<Doorbell>, spin: Spin) -> Self {
        let (active, woken) = Default::default();
        Self { slots: Slab::new(), active, alarms: BTreeSet::new(), doorbell, woken, spin }
    }

    pub(crate) fn answer_doorbell(&mut self, now: Instant) {
        self.doorbell.answer(&mut self.woken);
        while let Some(key) = self.woken.pop() {
            // A waker may outlive its task.
            if self.slots.contains(key) {
                self.wake(key, now).woken();
            }
        }
    }

    pub(crate) fn insert(&mut self, task: Box<dyn Task>, now: Instant) -> usize {
        let key = self.slots.insert(Slot {
            task: Some(task),
            is_parked: true,
            last_work: now,
            budget: self.spin.least,
            alarm: None,
            recipient: None,
        });
        self.wake(key, now);
        key
    }

    /// Sends the task to `recipient` once it has wound down.
    pub(crate) fn recall(&mut self, key: usize, now: Instant, recipient: Recipient) {
        self.wake(key, now).wind_down();
        self.slots[key].recipient = Some(recipient);
    }

    #[inline]
    pub(crate) fn wake(&mut self, key: usize, now: Instant) -> &mut dyn Task {
        let slot = &mut self.slots[key];
        let task = slot.task.as_deref_mut().expect("a running task is not woken");
        if std::mem::take(&mut slot.is_parked) {
            self.active.push(key);
            let alarm = slot.alarm.take().inspect(|&alarm| _ = self.alarms.remove(&(alarm, key)));
            // Spinning would have saved an alarm nothing.
            if alarm.is_none_or(|alarm| now < alarm) {
                slot.budget = self.spin.after_pause(slot.budget, now - slot.last_work);
            }
            task.unpark();
        }
        slot.last_work = now;
        task
    }

    /// How long the poller may sleep. `None` is until something happens.
    ///
    /// `clock` is read only if there is a time to wake at, so that a busy poller does not pay for it.
    #[inline]
    pub(crate) fn idle_time(
        &self,
        last_round: Instant,
        clock: impl FnOnce() -> Instant,
    ) -> Option<Duration> {
        let mut first = self.alarms.first().map(|(alarm, _)| *alarm);
        for slot in self.active.iter().map(|&key| &self.slots[key]) {
            match &slot.task {
                Some(task) if task.is_backlogged() && last_round >= slot.last_work + REFILL => {
                    first =
                        [first, task.alarm(), Some(last_round + DOZE)].into_iter().flatten().min();
                }
                _ => return Some(Duration::ZERO),
            }
        }
        first.map(|alarm| alarm.saturating_duration_since(clock()))
    }

    /// Runs `action` on a task, with the rest of the poller as its context.
    #[inline]
    pub(crate) fn enter<R>(
        &mut self,
        key: usize,
        now: Instant,
        reactor: &mut Reactor,
        action: impl FnOnce(&mut dyn Task, &mut Context<'_>) -> R,
    ) -> R {
        let mut task = self.slots[key].task.take().expect("a task does not enter itself");
        let result = action(&mut *task, &mut Context { now, key, reactor, schedule: self });
        self.slots[key].task = Some(task);
        result
    }

    /// Gives each active task one turn, and returns whether any had work.
    pub(crate) fn round(&mut self, now: Instant, reactor: &mut Reactor) -> bool {
        while let Some(&(_, key)) = self.alarms.first().filter(|(alarm, _)| *alarm <= now) {
            self.wake(key, now);
        }
        let (mut position, mut any) = (0, false);
        while let Some(&key) = self.active.get(position) {
            let worked = self.enter(key, now, reactor, |task, cx| task.turn(cx));
            any |= worked;
            if self.stays_active(key, worked, now, reactor) {
                position += 1;
            } else {
                self.active.swap_remove(position);
            }
        }
        any
    }

    fn stays_active(
        &mut self,
        key: usize,
        worked: bool,
        now: Instant,
        reactor: &mut Reactor,
    ) -> bool {
        let slot = &mut self.slots[key];
        if slot.recipient.is_some()
            && let Some(task) = slot.task.take_if(|task| task.wind_down())
            && let Some(recipient) = slot.recipient.take()
        {
            self.slots.remove(key);
            reactor.unwatch(key, None);
            recipient(task);
            return false;
        }
        if worked {
            slot.last_work = now;
        } else if now >= slot.last_work + slot.budget
            && let Some(task) = &mut slot.task
        {
            if task.park() {
                (slot.is_parked, slot.alarm) = (true, task.alarm());
                self.alarms.extend(slot.alarm.map(|alarm| (alarm, key)));
                return false;
            }
            task.unpark();
            slot.last_work = now;
        }
        true
    }
}
