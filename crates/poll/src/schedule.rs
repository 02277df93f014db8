//! A poller's tasks, and which of them get turns.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::doorbell::Doorbell;
use crate::fair::{Fair, Seat};
use crate::reactor::Reactor;
use crate::{Account, Context, Spin, Task, TenantId};

/// The longest that a backlogged task goes without a turn.
const DOZE: Duration = Duration::from_millis(2);
/// Until then it is polled, since a driver answers completions with new requests.
const REFILL: Duration = Duration::from_micros(50);

/// The most of an account's debt that one turn pays off.
const INSTALMENT: Duration = Duration::from_micros(100);

pub(crate) type Recipient = Box<dyn FnOnce(Box<dyn Task>) + Send>;

struct Slot {
    /// `None` while the task runs.
    task: Option<Box<dyn Task>>,
    /// `None` for a task that serves all tenants, and so has a turn in every round.
    owner: Option<Owner>,
    /// Its place in `active`, unless it is parked.
    position: Option<usize>,
    last_work: Instant,
    /// How long it is polled after that.
    budget: Duration,
    /// Set while the task is in `alarms`.
    alarm: Option<Instant>,
    /// Set once the task is wanted back.
    recipient: Option<Recipient>,
}

struct Owner {
    account: Arc<Account>,
    /// The account's tenant at the last look, and its seat.
    tenant: TenantId,
    seat: Seat,
}

pub(crate) struct Schedule {
    slots: Slab<Slot>,
    /// The tasks that are not parked. The others cost a round nothing.
    active: Vec<usize>,
    /// Those of them that have no owner.
    common: Vec<usize>,
    fair: Fair,
    /// The task whose work ended the last round, until it is charged.
    debtor: Option<usize>,
    /// Up to when the time of this round has been charged.
    charged_until: Instant,
    /// The parked tasks that want a turn at some time.
    alarms: BTreeSet<(Instant, usize)>,
    pub(crate) doorbell: Arc<Doorbell>,
    /// Empty, and kept for its capacity.
    woken: Vec<usize>,
    spin: Spin,
}

impl Schedule {
    pub(crate) fn new(doorbell: Arc<Doorbell>, spin: Spin) -> Self {
        Self {
            slots: Slab::new(),
            active: Vec::new(),
            common: Vec::new(),
            fair: Fair::default(),
            debtor: None,
            charged_until: Instant::now(),
            alarms: BTreeSet::new(),
            doorbell,
            woken: Vec::new(),
            spin,
        }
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

    pub(crate) fn insert(
        &mut self,
        task: Box<dyn Task>,
        account: Option<Arc<Account>>,
        now: Instant,
    ) -> usize {
        let owner = account.map(|account| {
            let tenant = account.tenant();
            Owner { seat: self.fair.join(tenant), tenant, account }
        });
        let key = self.slots.insert(Slot {
            task: Some(task),
            owner,
            position: None,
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
        if slot.position.is_none() {
            slot.position = Some(self.active.len());
            self.active.push(key);
            match &mut slot.owner {
                Some(owner) => owner.enqueue(key, &mut self.fair),
                None => self.common.push(key),
            }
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

    /// Gives each common task a turn, and then tenants' tasks until one has work. Returns whether any
    /// had. Call [`end_round`](Self::end_round) before the next.
    pub(crate) fn round(&mut self, now: Instant, reactor: &mut Reactor) -> bool {
        self.charged_until = now;
        while let Some(&(_, key)) = self.alarms.first().filter(|(alarm, _)| *alarm <= now) {
            self.wake(key, now);
        }
        let (mut position, mut any) = (0, false);
        while let Some(&key) = self.common.get(position) {
            let worked = self.enter(key, now, reactor, |task, cx| task.turn(cx));
            any |= worked;
            if self.stays_active(key, worked, now, reactor) {
                position += 1;
            } else {
                self.common.swap_remove(position);
            }
        }
        self.fair.begin_round();
        while let Some(key) = self.fair.next_task() {
            let worked = self.enter(key, now, reactor, |task, cx| task.turn(cx));
            if self.stays_active(key, worked, now, reactor)
                && let Some(owner) = &mut self.slots[key].owner
            {
                owner.enqueue(key, &mut self.fair);
                if worked {
                    self.debtor = Some(key);
                    return true;
                }
            }
        }
        any
    }

    /// Charges the last round's work. It has gone on until `now`, since the kernel does a part of it
    /// when its calls are submitted.
    #[inline]
    pub(crate) fn end_round(&mut self, now: Instant) {
        if let Some(owner) = self.debtor.take().and_then(|key| self.slots[key].owner.as_ref()) {
            let time =
                now.saturating_duration_since(self.charged_until) + owner.account.repay(INSTALMENT);
            owner.account.add(time);
            self.fair.end_round(time, owner.account.weight());
        }
    }

    /// Charges `account` for the round so far, as far as nobody has been.
    pub(crate) fn charge(&mut self, account: &Account, now: Instant) {
        let time = now.saturating_duration_since(std::mem::replace(&mut self.charged_until, now));
        account.add(time);
        self.fair.charge(account.tenant(), time, account.weight());
    }

    fn deactivate(&mut self, key: usize) {
        let position = self.slots[key].position.take().expect("only an active task has turns");
        self.active.swap_remove(position);
        if let Some(&moved) = self.active.get(position) {
            self.slots[moved].position = Some(position);
        }
    }

    #[inline]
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
            self.deactivate(key);
            self.slots.remove(key).owner.inspect(|owner| self.fair.leave(owner.seat));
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
                slot.alarm = task.alarm();
                self.alarms.extend(slot.alarm.map(|alarm| (alarm, key)));
                self.deactivate(key);
                return false;
            }
            task.unpark();
            slot.last_work = now;
        }
        true
    }
}

impl Owner {
    /// Has the task wait for a turn, with the tenant that its account has by now.
    #[inline]
    fn enqueue(&mut self, key: usize, fair: &mut Fair) {
        let tenant = self.account.tenant();
        if tenant != self.tenant {
            fair.leave(self.seat);
            (self.tenant, self.seat) = (tenant, fair.join(tenant));
        }
        fair.enqueue(self.seat, key);
    }
}
