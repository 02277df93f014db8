//! The loop that a poller thread runs.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;

use crate::reactor::{Event, Reactor};
use crate::schedule::Schedule;

/// Owns the watch on the doorbell. No task has this key.
const MAILBOX: usize = usize::MAX;

pub(crate) type Command = Box<dyn FnOnce(&mut Worker) + Send>;

pub(crate) struct Worker {
    pub(crate) reactor: Reactor,
    pub(crate) schedule: Schedule,
}

impl Worker {
    /// Runs until `commands` has no sender left. A write to `doorbell` announces each command.
    pub(crate) fn run(reactor: Reactor, commands: &Receiver<Command>, doorbell: &Arc<File>) {
        let mut worker = Self { reactor, schedule: Schedule::default() };
        worker.reactor.watch(MAILBOX, 0, Arc::clone(doorbell));
        loop {
            worker.reactor.exchange(worker.schedule.idle_time());
            let now = Instant::now();
            while let Some(event) = worker.reactor.next_event() {
                match event {
                    Event::Readable { owner: MAILBOX, .. } => {
                        if !worker.obey(commands, doorbell) {
                            return;
                        }
                    }
                    Event::Readable { owner, tag } => {
                        worker.schedule.wake(owner, now).readable(tag)
                    }
                    Event::Transferred { owner, transfer } => {
                        worker.schedule.wake(owner, now).transferred(transfer)
                    }
                }
            }
            worker.schedule.round(now, &mut worker.reactor);
        }
    }

    /// Returns whether more commands can come.
    fn obey(&mut self, commands: &Receiver<Command>, mut doorbell: &File) -> bool {
        // The count does not matter, and an earlier call may have cleared it.
        let _ = doorbell.read(&mut [0; 8]);
        loop {
            match commands.try_recv() {
                Ok(command) => command(self),
                Err(reason) => return reason == TryRecvError::Empty,
            }
        }
    }
}
