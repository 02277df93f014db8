//! One device's life, as a task of its own: it starts, tries again until it can, serves and stops.
//!
//! It waits for nothing but its own files and sockets, and for devices that have those now.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use gangway_session::BUSY_PATIENCE;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info, warn};

use super::controls::Controls;
use super::tenants::Tenants;
use super::workshop::{Engine, Failure, Running, Workshop};
use crate::allocator;
use crate::config::{Claims, Device, Whereabouts};
use crate::threads::off_thread;

/// A predecessor is usually gone in a moment. The longer a wait lasts, the rarer the attempts get.
const RETRY_INTERVALS: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(1)];
/// A shorter wait for something busy is no news.
const QUIET_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) enum Phase {
    /// With the last failure, and when the attempt that met it began.
    Starting(Option<(Failure, Instant)>),
    Running(Controls),
    Stopping,
    Ended(Result<(), String>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// Each time it is given, a device that has failed tries again at once.
    Run,
    Stop,
    /// The process is about to end.
    Exit,
}

/// What the lives of a daemon share.
pub(super) struct World {
    pub(super) workshop: Workshop,
    claims: Mutex<Ledger>,
    tenants: Mutex<Tenants>,
}

struct Ledger {
    claims: Claims,
    /// The lives that have been told to stop, and still hold their claims.
    leaving: HashMap<usize, Arc<Life>>,
    lives_so_far: usize,
}

impl World {
    pub(super) fn new(workshop: Workshop, claims: Claims) -> Self {
        Self {
            workshop,
            tenants: Mutex::default(),
            claims: Mutex::new(Ledger { claims, leaving: HashMap::new(), lives_so_far: 0 }),
        }
    }

    pub(super) fn tenants(&self) -> MutexGuard<'_, Tenants> {
        self.tenants.lock().expect("nothing panics under this lock")
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.claims.lock().expect("nothing panics under this lock")
    }
}

pub(super) struct Life {
    world: Arc<World>,
    number: usize,
    born: Instant,
    /// With its live changes, and where its paths led at the last look.
    facts: Mutex<(Arc<Device>, Whereabouts)>,
    phase: watch::Sender<Phase>,
    order: watch::Sender<Order>,
    /// When the attempt that is under way began.
    attempt: Mutex<Option<Instant>>,
    /// Those of its last start.
    warnings: Mutex<Vec<String>>,
}

impl Life {
    /// Its first attempt waits until `gate` has no sender left. With `is_awaited`, the caller reports a
    /// failure, so the log need not.
    pub(super) fn begin(
        world: &Arc<World>,
        device: Device,
        whereabouts: Whereabouts,
        is_awaited: bool,
        gate: Option<watch::Receiver<()>>,
    ) -> Arc<Self> {
        let number = {
            let mut ledger = world.ledger();
            ledger.lives_so_far += 1;
            ledger.lives_so_far
        };
        let life = Arc::new(Self {
            world: Arc::clone(world),
            number,
            born: Instant::now(),
            facts: Mutex::new((Arc::new(device), whereabouts)),
            phase: watch::Sender::new(Phase::Starting(None)),
            order: watch::Sender::new(Order::Run),
            attempt: Mutex::default(),
            warnings: Mutex::default(),
        });
        // Of two that clash, the earlier wins. The later finds out at its first attempt.
        let _ = life.claim();
        tokio::spawn(Arc::clone(&life).live(gate, is_awaited));
        life
    }

    pub(super) fn device(&self) -> Arc<Device> {
        Arc::clone(&self.facts().0)
    }

    pub(super) fn whereabouts(&self) -> Whereabouts {
        self.facts().1.clone()
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    pub(super) fn controls(&self) -> Option<Controls> {
        match &*self.phase.borrow() {
            Phase::Running(controls) => Some(controls.clone()),
            _ => None,
        }
    }

    /// What the operator should know of it, while it runs.
    pub(super) fn warnings(&self) -> Vec<String> {
        let Some(controls) = self.controls() else { return Vec::new() };
        self.start_warnings().iter().cloned().chain(controls.warning()).collect()
    }

    /// How long the attempt that is under way has taken so far.
    pub(super) fn attempt_time(&self) -> Option<Duration> {
        self.attempt().map(|start| start.elapsed())
    }

    /// `device` may differ only in what can change live.
    pub(super) fn change(&self, device: Device) {
        self.controls().inspect(|controls| self.adjust(controls, &device));
        self.facts().0 = Arc::new(device);
    }

    /// For a disk that already runs on the image that `device` names.
    pub(super) fn relocate(&self, device: Device, whereabouts: Whereabouts) {
        self.facts().1 = whereabouts;
        // The image's own lock keeps any rival out.
        let _ = self.claim_for(&device);
        self.change(device);
    }

    fn adjust(&self, controls: &Controls, device: &Device) {
        controls.adjust(device, &self.world.workshop.switches);
        let account = &controls.status().account;
        self.world.tenants().assign(self.number, account, device.tenant(), device.share.weight);
    }

    /// Takes what it would need as `device` in place of what it has, or changes nothing. One that has
    /// yet to start takes that at its next attempt.
    pub(super) fn claim_for(&self, device: &Device) -> anyhow::Result<()> {
        let Some(_) = self.controls() else { return Ok(()) };
        let whereabouts = self.whereabouts();
        self.world
            .ledger()
            .claims
            .set(self.number, device, &whereabouts)
            .map_err(|clash| clash.error)
    }

    pub(super) fn release_claims(&self) {
        self.world.ledger().claims.release(self.number);
    }

    pub(super) fn order(self: &Arc<Self>, order: Order) {
        if *self.order.borrow() != Order::Run {
            return;
        }
        if order != Order::Run {
            self.world.ledger().leaving.insert(self.number, Arc::clone(self));
        }
        self.order.send_replace(order);
    }

    /// Waits until it runs, or an attempt that began after `since` has failed. While something is
    /// busy, only a failure after some seconds counts.
    pub(super) async fn outcome(self: Arc<Self>, since: Instant) -> Result<(), String> {
        let mut phases = self.phase.subscribe();
        loop {
            match &*phases.borrow_and_update() {
                Phase::Running(_) => return Ok(()),
                Phase::Starting(Some((Failure { cause, is_busy }, tried)))
                    if *tried >= since && (!is_busy || *tried >= self.born + BUSY_PATIENCE) =>
                {
                    return Err(cause.clone());
                }
                Phase::Starting(_) => {}
                Phase::Stopping | Phase::Ended(_) => return Err("it has been removed".into()),
            }
            // The sender is our own.
            let _ = phases.changed().await;
        }
    }

    /// Likewise, but one that has long been waiting for its store is not waited for.
    pub(super) async fn outcome_soon(self: Arc<Self>, since: Instant) {
        let is_stuck = self.attempt_time().is_some_and(|time| time >= BUSY_PATIENCE);
        if !is_stuck {
            let _ = self.outcome(since).await;
        }
    }

    pub(super) async fn first_outcome(self: Arc<Self>) -> Result<(), String> {
        let born = self.born;
        self.outcome(born).await
    }

    /// Waits until it has stopped, and returns the outcome of its last flush.
    pub(super) async fn end(self: Arc<Self>) -> Result<(), String> {
        let mut phases = self.phase.subscribe();
        match phases.wait_for(|phase| matches!(phase, Phase::Ended(_))).await.as_deref() {
            Ok(Phase::Ended(outcome)) => outcome.clone(),
            _ => unreachable!("the sender is our own"),
        }
    }

    async fn live(self: Arc<Self>, gate: Option<watch::Receiver<()>>, mut is_awaited: bool) {
        if let Some(mut gate) = gate {
            tokio::select! {
                _ = gate.changed() => {}
                () = self.told_to_stop() => {}
            }
        }
        let mut outcome = Ok(());
        while let Some(running) = self.start(std::mem::take(&mut is_awaited)).await {
            outcome = self.serve(running).await;
            self.world.tenants().remove(self.number);
        }
        self.release_claims();
        self.world.ledger().leaving.remove(&self.number);
        self.phase.send_replace(Phase::Ended(outcome.map_err(|error| format!("{error:#}"))));
    }

    /// `None` if it is told to stop first.
    async fn start(&self, is_awaited: bool) -> Option<Running> {
        let (mut orders, mut logged, mut is_stale) = (self.order.subscribe(), None, false);
        while *orders.borrow_and_update() == Order::Run {
            let began = Instant::now();
            *self.attempt() = Some(began);
            if is_stale {
                let device = self.device();
                let whereabouts =
                    self.unless_stopped(move || Whereabouts::look_up(&device)).await?;
                self.facts().1 = whereabouts;
            }
            let outcome = match self.claim() {
                Ok(()) => self.assemble().await?.map_err(|failure| (failure, None)),
                Err(clash) => Err(clash),
            };
            *self.attempt() = None;
            let (name, age) = (self.device().name().to_owned(), self.born.elapsed());
            let (failure, predecessor) = match outcome {
                Ok(running) => {
                    logged.inspect(|_| info!("{name}: started"));
                    return Some(running);
                }
                Err(setback) => setback,
            };
            let is_news = !is_awaited && (!failure.is_busy || age >= QUIET_WAIT);
            if is_news && logged.replace(failure.cause.clone()).as_ref() != Some(&failure.cause) {
                error!("{name}: failed: {}", failure.cause);
            }
            let [least, most] = RETRY_INTERVALS;
            let pause =
                if failure.is_busy { age / 8 } else { age.max(most / 4) }.clamp(least, most);
            self.phase.send_replace(Phase::Starting(Some((failure, began))));
            is_stale = predecessor.is_none();
            let wait = async move {
                match predecessor {
                    Some(life) => _ = timeout(BUSY_PATIENCE, life.end()).await,
                    None => sleep(pause).await,
                }
            };
            tokio::select! {
                () = wait => {}
                _ = orders.changed() => {}
            }
        }
        None
    }

    /// `None` if it is told to stop while its parts keep it waiting.
    async fn assemble(&self) -> Option<Result<Running, Failure>> {
        let (world, device) = (Arc::clone(&self.world), self.device());
        let parts = match self.unless_stopped(move || world.workshop.prepare(&device)).await? {
            Ok(parts) => parts,
            Err(failure) => return Some(Err(failure)),
        };
        let (world, device) = (Arc::clone(&self.world), self.device());
        Some(off_thread(move || world.workshop.launch(&device, parts)).await)
    }

    /// Does `work`, which may hang, and does not wait for it after an order to stop.
    async fn unless_stopped<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let mut task = tokio::spawn(off_thread(work));
        tokio::select! {
            biased;
            () = self.told_to_stop() => {}
            result = &mut task => return Some(result.expect("the work does not panic")),
        }
        // Even closing a file can hang.
        tokio::spawn(async move {
            let result = task.await;
            off_thread(move || drop(result)).await;
        });
        None
    }

    /// A failure comes with the life that is in the way, if that is stopping.
    fn claim(&self) -> Result<(), (Failure, Option<Arc<Self>>)> {
        let (facts, mut ledger) = (self.facts(), self.world.ledger());
        let Err(clash) = ledger.claims.set(self.number, &facts.0, &facts.1) else { return Ok(()) };
        let Some(other) = ledger.leaving.get(&clash.holder) else {
            return Err((clash.error.into(), None));
        };
        let name = other.device().name().to_owned();
        let cause = format!("it waits for {name} to stop, which waits for its store or its VMM");
        Err((Failure { cause, is_busy: true }, Some(Arc::clone(other))))
    }

    /// Until it is told to stop, or has to start again.
    async fn serve(&self, mut running: Running) -> anyhow::Result<()> {
        self.adjust(&running.controls, &self.device());
        *self.start_warnings() = std::mem::take(&mut running.warnings);
        self.phase.send_replace(Phase::Running(running.controls.clone()));
        self.warnings().iter().for_each(|warning| warn!("{}: {warning}", self.device().name()));
        let controls = running.controls.clone();
        let stop = async move {
            tokio::select! {
                () = self.told_to_stop() => {}
                () = controls.await_replacement() => {
                    self.phase.send_replace(Phase::Starting(None));
                    return;
                }
            }
            if !controls.is_connected() && controls.status().trouble().is_none() {
                self.world.workshop.forget_guests(&self.device());
            }
            self.phase.send_replace(Phase::Stopping);
        };
        match &mut running.engine {
            Engine::Endpoint(endpoint) => endpoint.run(stop).await,
            Engine::Tap | Engine::Nic(_) => stop.await,
        }
        let (world, is_last) = (Arc::clone(&self.world), *self.order.borrow() == Order::Exit);
        let outcome = off_thread(move || world.workshop.dismantle(running, is_last)).await;
        if !is_last {
            allocator::release_free_pages_soon();
        }
        outcome
    }

    async fn told_to_stop(&self) {
        // The sender is our own.
        let _ = self.order.subscribe().wait_for(|&order| order != Order::Run).await;
    }

    fn facts(&self) -> MutexGuard<'_, (Arc<Device>, Whereabouts)> {
        self.facts.lock().expect("nothing panics under this lock")
    }

    fn start_warnings(&self) -> MutexGuard<'_, Vec<String>> {
        self.warnings.lock().expect("nothing panics under this lock")
    }

    fn attempt(&self) -> MutexGuard<'_, Option<Instant>> {
        self.attempt.lock().expect("nothing panics under this lock")
    }
}
