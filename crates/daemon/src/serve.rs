//! `gangway serve`: sets the process up, and runs the host until a signal ends it.

use std::sync::Arc;

use anyhow::Context;
use gangway_poll::Pool;
use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::config::Flags;
use crate::host::{Host, Plan};
use crate::sandbox::{self, Needs};
use crate::{allocator, control, log, metrics};

pub fn run(flags: Flags) -> anyhow::Result<()> {
    let plan = Plan::new(flags.load()?)?;
    allocator::set_up();
    let _log = sandbox::without_capabilities(log::start)?;
    raise_file_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .thread_name("control")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(flags, plan));
    // The watchdog's thread may be waiting for a poller.
    runtime.shutdown_background();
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
    let scrapes = match settings.metrics {
        Some(address) => Some(
            TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot serve metrics on {address}"))?,
        ),
        None => None,
    };
    let needs = Needs::of(plan.devices(), flags.config.is_some() || settings.control.is_some());
    let host = Arc::new(Host::new(flags, plan, pollers.clone())?);
    // Before any device, so that every start shows that devices can be added within.
    sandbox::enter(&pollers, needs).context("cannot confine the daemon")?;

    let commands =
        settings.control.map(|path| control::listen(&path, settings.control_group)).transpose()?;
    if let Err(error) = off_thread(&host, Host::start).await {
        return off_thread(&host, Host::stop).await.and(Err(error));
    }
    let commands =
        commands.map(|listener| tokio::spawn(control::serve(listener, Arc::clone(&host))));
    scrapes.map(|listener| tokio::spawn(metrics::serve(listener, Arc::clone(&host))));
    tokio::spawn(feed_watchdog(Arc::clone(&host)));
    tell_systemd(NotifyState::Ready);

    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hang_up.recv() => {
                let host = Arc::clone(&host);
                // It logs its own outcome.
                spawn_blocking(move || host.reload());
            }
        }
    }
    info!("stopping");
    tell_systemd(NotifyState::Stopping);
    let outcome = off_thread(&host, Host::stop).await;
    if let Some(task) = commands {
        task.abort();
        // By then its socket file is gone.
        let _ = task.await;
    }
    outcome
}

async fn off_thread(
    host: &Arc<Host>,
    action: fn(&Host) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let host = Arc::clone(host);
    spawn_blocking(move || action(&host)).await?
}

/// systemd restarts the daemon if this thread or any poller is stuck.
async fn feed_watchdog(host: Arc<Host>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    while off_thread(&host, Host::check_pollers).await.is_ok() {
        tell_systemd(NotifyState::Watchdog);
        tokio::time::sleep(limit / 3).await;
    }
}

fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!("cannot notify systemd: {error}");
    }
}
