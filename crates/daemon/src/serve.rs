//! `gangway serve`: sets the process up, and runs the host until a signal ends it.

use std::sync::Arc;

use anyhow::Context;
use gangway_poll::Pool;
use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::config::Flags;
use crate::host::{Host, Plan};
use crate::sandbox::{self, Needs};
use crate::socket::Listener;
use crate::{allocator, control, log, metrics, sweeper};

pub fn run(flags: Flags) -> anyhow::Result<()> {
    let plan = Plan::new(flags.load()?)?;
    allocator::set_up();
    let sweeper = sweeper::start();
    let _log = sandbox::without_capabilities(log::start)?;
    if let Err(error) = sweeper {
        warn!("there is no sweeper, so a hung store can keep the next daemon out: {error:#}");
    }
    raise_file_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(flags, plan));
    // A task that is left may own a file that takes for ever to close.
    std::mem::forget(runtime);
    outcome
}

/// Each queue brings up to three files, so the usual soft limit is soon reached.
fn raise_file_limit() -> anyhow::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).context("cannot raise the limit on open files")
}

async fn serve(flags: Flags, plan: Plan) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;

    let settings = plan.settings().clone();
    let pollers = Pool::start(&settings.poll_cpus()?, settings.spin())?;
    let scrapes = settings.metrics.map(metrics::listen).transpose()?;
    let group = settings.control_group().unwrap_or_else(|error| {
        warn!("{error:#}; only the daemon's user and root can use the control socket");
        None
    });
    let needs = Needs::of(plan.devices(), flags.config.is_some() || settings.control.is_some());
    let host = Arc::new(Host::new(flags, &plan, pollers.clone())?);
    start_watchdog(pollers.clone())?;
    // Before any device, so that every start shows that devices can be added within.
    sandbox::enter(&pollers, needs).context("cannot confine the daemon")?;
    let commands = settings.control.map(|path| control::listen(&path, group)).transpose()?;

    let mut servers = JoinSet::new();
    let run = async {
        start(&host, plan, commands, scrapes, &mut servers).await?;
        while hang_up.recv().await.is_some() {
            let host = Arc::clone(&host);
            // It logs its own outcome.
            tokio::spawn(async move { host.reload().await });
        }
        anyhow::Ok(())
    };
    let outcome = tokio::select! {
        outcome = run => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    if outcome.is_ok() {
        info!("stopping");
    }
    tell_systemd(NotifyState::Stopping);
    let ask_for_time = |time: std::time::Duration| {
        tell_systemd(NotifyState::ExtendTimeoutUsec(time.as_micros() as u32));
    };
    let stopped = host.stop(ask_for_time).await;
    // That removes the control socket's file.
    servers.shutdown().await;
    outcome.and(stopped)
}

async fn start(
    host: &Arc<Host>,
    plan: Plan,
    commands: Option<Listener>,
    scrapes: Option<TcpListener>,
    servers: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    // No client should take a device for failed that has not had its chance.
    host.start(plan).await?;
    commands.map(|listener| servers.spawn(control::serve(listener, Arc::clone(host))));
    scrapes.map(|listener| servers.spawn(metrics::serve(listener, Arc::clone(host))));
    host.await_flags().await?;
    tell_systemd(NotifyState::Ready);
    Ok(())
}

/// systemd restarts the daemon if the main thread or any poller is stuck. The pollers are asked from
/// a thread that stays, since none may be had later.
fn start_watchdog(pollers: Pool) -> anyhow::Result<()> {
    let Some(limit) = sd_notify::watchdog_enabled() else { return Ok(()) };
    let runtime = tokio::runtime::Handle::current();
    let feed = move || {
        if let Err(error) = sandbox::drop_capabilities() {
            return warn!("the watchdog cannot drop its capabilities: {error}");
        }
        loop {
            pollers.pollers().iter().for_each(|poller| poller.run(|| ()));
            runtime.spawn(async { tell_systemd(NotifyState::Watchdog) });
            std::thread::sleep(limit / 3);
        }
    };
    std::thread::Builder::new().name("watchdog".into()).spawn(feed)?;
    Ok(())
}

fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!("cannot notify systemd: {error}");
    }
}
