//! A schedule on a made-up clock, with tasks that do as they are told and note what they are asked.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::doorbell::Doorbell;
use crate::reactor::Reactor;
use crate::schedule::Schedule;
use crate::task::downcast;
use crate::{Account, Context, Spin, Task, TaskId};

/// The bounds of a budget. All times in these tests are microseconds since the start.
pub(super) const LEAST: u64 = 100;
pub(super) const MOST: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Asked {
    Turn,
    Park,
    Unpark,
    Woken,
    WindDown,
}

#[derive(Default)]
pub(super) struct Puppet {
    /// The number of turns that will find work.
    pub(super) work: u32,
    pub(super) refuses_to_park: bool,
    pub(super) is_backlogged: bool,
    pub(super) has_io_under_way: bool,
    pub(super) alarm: Option<Instant>,
    /// Gets work from this task's next turn.
    pub(super) peer: Option<TaskId<Puppet>>,
    asked: Vec<Asked>,
}

impl Task for Puppet {
    fn turn(&mut self, cx: &mut Context<'_>) -> bool {
        self.asked.push(Asked::Turn);
        if let Some(peer) = self.peer.take() {
            cx.peer(peer).work += 1;
        }
        let worked = self.work > 0;
        self.work = self.work.saturating_sub(1);
        worked
    }

    fn is_backlogged(&self) -> bool {
        self.is_backlogged
    }

    fn park(&mut self) -> bool {
        self.asked.push(Asked::Park);
        !self.refuses_to_park
    }

    fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    fn unpark(&mut self) {
        self.asked.push(Asked::Unpark);
    }

    fn readable(&mut self, _: u64) {
        unreachable!("a puppet watches no file");
    }

    fn woken(&mut self) {
        self.asked.push(Asked::Woken);
    }

    fn wind_down(&mut self) -> bool {
        self.asked.push(Asked::WindDown);
        !self.has_io_under_way
    }
}

pub(super) struct Harness {
    schedule: Schedule,
    reactor: Reactor,
    start: Instant,
    recipient: Sender<Box<dyn Task>>,
    recalled: Receiver<Box<dyn Task>>,
}

impl Harness {
    pub(super) fn new() -> Self {
        let doorbell = Doorbell::new().unwrap();
        let reactor = Reactor::new(&[], &doorbell).unwrap();
        let spin = Spin { least: Duration::from_micros(LEAST), most: Duration::from_micros(MOST) };
        let (recipient, recalled) = mpsc::channel();
        let schedule = Schedule::new(doorbell, spin);
        Self { schedule, reactor, start: Instant::now(), recipient, recalled }
    }

    fn instant(&self, time: u64) -> Instant {
        self.start + Duration::from_micros(time)
    }

    /// Adds a task that has no work, and returns its key.
    pub(super) fn add(&mut self, now: u64) -> usize {
        self.add_with(None, now)
    }

    pub(super) fn add_with(&mut self, account: Option<Arc<Account>>, now: u64) -> usize {
        let key = self.schedule.insert(Box::new(Puppet::default()), account, self.instant(now));
        assert_eq!(self.asked(key), [Asked::Unpark]);
        key
    }

    /// Reaches a task without waking it.
    pub(super) fn task(&mut self, key: usize) -> &mut Puppet {
        downcast(self.schedule.slots[key].task.as_deref_mut().unwrap())
    }

    pub(super) fn set_alarm(&mut self, key: usize, time: u64) {
        self.task(key).alarm = Some(self.instant(time));
    }

    pub(super) fn set_peer(&mut self, key: usize, peer: usize) {
        self.task(key).peer = Some(TaskId { key: peer, kind: PhantomData });
    }

    /// What a task has been asked since the last call.
    pub(super) fn asked(&mut self, key: usize) -> Vec<Asked> {
        std::mem::take(&mut self.task(key).asked)
    }

    pub(super) fn round(&mut self, now: u64) -> bool {
        self.schedule.end_round(self.instant(now));
        self.schedule.round(self.instant(now), &mut self.reactor)
    }

    /// Runs a round each microsecond from `now` on, and returns the time of the one that parks `key`.
    pub(super) fn run_until_parked(&mut self, key: usize, now: u64) -> u64 {
        for time in now..=now + 2 * MOST {
            self.round(time);
            if self.asked(key).ends_with(&[Asked::Park]) {
                return time;
            }
        }
        panic!("the task is never parked");
    }

    pub(super) fn wake(&mut self, key: usize, now: u64) {
        self.schedule.wake(key, self.instant(now));
    }

    pub(super) fn waker(&mut self, key: usize) -> Waker {
        self.schedule.enter(key, self.start, &mut self.reactor, |_, cx| cx.waker())
    }

    pub(super) fn answer_doorbell(&mut self, now: u64) {
        self.schedule.answer_doorbell(self.instant(now));
    }

    pub(super) fn recall(&mut self, key: usize, now: u64) {
        let recipient = self.recipient.clone();
        let send = Box::new(move |task| recipient.send(task).unwrap());
        self.schedule.recall(key, self.instant(now), send);
    }

    /// If a recalled task has come back, what it was asked last.
    pub(super) fn returned(&mut self) -> Option<Vec<Asked>> {
        let mut task = self.recalled.try_recv().ok()?;
        Some(std::mem::take(&mut downcast::<Puppet>(&mut *task).asked))
    }

    pub(super) fn idle_time(&self, last_round: u64, now: u64) -> Option<u64> {
        let time = self.schedule.idle_time(self.instant(last_round), || self.instant(now))?;
        Some(time.as_micros() as u64)
    }
}
