//! The loop that a poller thread runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use crate::Spin;
use crate::doorbell::Doorbell;
use crate::reactor::Reactor;
use crate::ring::Event;
use crate::schedule::Schedule;

/// Owns the watch on the doorbell. No task has this key.
const MAILBOX: usize = usize::MAX;

pub(crate) type Command = Box<dyn FnOnce(&mut Worker) + Send>;

pub(crate) struct Worker {
    pub(crate) reactor: Reactor,
    pub(crate) schedule: Schedule,
}

impl Worker {
    /// Runs until `commands` has no sender left. The `doorbell` announces each command.
    pub(crate) fn run(
        reactor: Reactor,
        commands: &Receiver<Command>,
        doorbell: Arc<Doorbell>,
        spin: Spin,
        busy_nanos: &AtomicU64,
    ) {
        let file = Arc::clone(&doorbell.file);
        let mut worker = Self { reactor, schedule: Schedule::new(doorbell, spin) };
        worker.reactor.watch(MAILBOX, 0, file);
        let (mut is_idle, mut now, mut busy) = (true, Instant::now(), 0);
        loop {
            let idle_time = worker.schedule.idle_time(now, Instant::now);
            worker.reactor.exchange(idle_time);
            worker.reactor.make_way_for_helpers(is_idle);
            let last_round = std::mem::replace(&mut now, Instant::now());
            worker.schedule.end_round(now);
            if !is_idle && idle_time == Some(Duration::ZERO) {
                busy += (now - last_round).as_nanos() as u64;
                busy_nanos.store(busy, Relaxed);
            }
            while let Some(event) = worker.reactor.next_event() {
                if !matches!(event, Event::Readable { owner: MAILBOX, .. }) {
                    worker.deliver(event, now);
                } else if !worker.answer_doorbell(commands, now) {
                    return;
                }
            }
            is_idle = !worker.schedule.round(now, &mut worker.reactor);
        }
    }

    #[inline]
    fn deliver(&mut self, event: Event, now: Instant) {
        match event {
            Event::Readable { owner, tag } => self.schedule.wake(owner, now).readable(tag),
            Event::Transferred { owner, transfer, result } => {
                self.schedule.wake(owner, now).transferred(transfer, result);
            }
        }
    }

    /// Returns whether more commands can come.
    fn answer_doorbell(&mut self, commands: &Receiver<Command>, now: Instant) -> bool {
        self.schedule.answer_doorbell(now);
        while let Some(event) = self.reactor.next_event_of_threads() {
            self.deliver(event, now);
        }
        loop {
            match commands.try_recv() {
                Ok(command) => command(self),
                Err(reason) => return reason == TryRecvError::Empty,
            }
        }
    }
}
