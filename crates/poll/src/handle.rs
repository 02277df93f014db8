//! How other threads talk to a poller and its tasks. Each call waits for the poller's answer.

use std::any::Any;
use std::fs::File;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::{Duration, Instant};

use crate::doorbell::Doorbell;
use crate::task::downcast;
use crate::worker::{Command, Worker};
use crate::{Account, Context, Task, TaskId};

/// A poller thread, which ends when the last clone of this is dropped.
#[derive(Clone)]
pub struct Poller(Arc<Mailbox>);

struct Mailbox {
    commands: Sender<Command>,
    // Declared after `commands`, so that its parting ring finds the channel closed.
    doorbell: PartingRing,
    tasks: AtomicUsize,
    cpu: usize,
    busy_nanos: Arc<AtomicU64>,
}

struct PartingRing(Arc<Doorbell>);

impl Drop for PartingRing {
    fn drop(&mut self) {
        self.0.ring();
    }
}

impl Poller {
    pub(crate) fn new(
        commands: Sender<Command>,
        doorbell: Arc<Doorbell>,
        cpu: usize,
        busy_nanos: Arc<AtomicU64>,
    ) -> Self {
        Self(Arc::new(Mailbox {
            commands,
            doorbell: PartingRing(doorbell),
            tasks: 0.into(),
            cpu,
            busy_nanos,
        }))
    }

    pub fn cpu(&self) -> usize {
        self.0.cpu
    }

    /// The time spent in rounds that found work.
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.0.busy_nanos.load(Relaxed))
    }

    pub(crate) fn task_count(&self) -> usize {
        self.0.tasks.load(Relaxed)
    }

    /// Moves `task` to this poller, which watches `file` for it under the tag 0. With no
    /// `account`, it serves all tenants and has a turn in every round.
    pub fn attach<T: Task>(
        &self,
        task: T,
        file: impl Into<Option<Arc<File>>>,
        account: Option<Arc<Account>>,
    ) -> TaskHandle<T> {
        self.0.tasks.fetch_add(1, Relaxed);
        let (task, file) = (Box::new(task), file.into());
        let key = self.ask(|worker, answer| {
            let key = worker.schedule.insert(task, account, Instant::now());
            file.into_iter().for_each(|file| worker.reactor.watch(key, 0, file));
            answer.give(key);
        });
        TaskHandle { poller: self.clone(), id: TaskId { key, kind: PhantomData } }
    }

    /// Runs `action` on the poller's thread.
    pub fn run<R: Send + 'static>(&self, action: fn() -> R) -> R {
        self.ask(move |_, answer| answer.give(action()))
    }

    fn ask<R: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Worker, Answer<R>) + Send + 'static,
    ) -> R {
        let (sender, receiver) = mpsc::sync_channel(1);
        let command = Box::new(|worker: &mut Worker| command(worker, Answer(sender)));
        self.0.commands.send(command).expect("a poller outlives its handles");
        self.0.doorbell.0.ring();
        receiver.recv().expect("a poller answers every command")
    }
}

struct Answer<R>(SyncSender<R>);

impl<R> Answer<R> {
    fn give(self, value: R) {
        self.0.send(value).expect("`ask` is waiting");
    }
}

/// A task on a poller. It stays there until it is detached, even if this is dropped.
pub struct TaskHandle<T> {
    poller: Poller,
    id: TaskId<T>,
}

impl<T: Task> TaskHandle<T> {
    pub fn id(&self) -> TaskId<T> {
        self.id
    }

    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// Runs `action` on the task, between two of its turns.
    pub fn call<R: Send + 'static>(
        &self,
        action: impl FnOnce(&mut T, &mut Context<'_>) -> R + Send + 'static,
    ) -> R {
        let key = self.id.key;
        self.poller.ask(move |Worker { reactor, schedule }, answer| {
            let now = Instant::now();
            schedule.wake(key, now);
            answer.give(schedule.enter(key, now, reactor, |task, cx| action(downcast(task), cx)));
        })
    }

    /// Takes the task back, once it has finished all that it started.
    pub fn detach(self) -> T {
        let key = self.id.key;
        let task: Box<dyn Any> = self.poller.ask::<Box<dyn Task>>(move |worker, answer| {
            worker.schedule.recall(key, Instant::now(), Box::new(|task| answer.give(task)));
        });
        self.poller.0.tasks.fetch_sub(1, Relaxed);
        *task.downcast().expect("a task's id carries its type")
    }
}
