//! Stops all devices, so that none waits for another's store.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::timeout;
use tracing::error;

use super::life::{Life, Order, Phase};
use super::{Controls, Host};
use crate::threads::{gather, off_thread};

/// For slow stores, while all other devices are still served.
const HEAD_START: Duration = Duration::from_secs(5);
/// Once those have stopped, their guests are waiting for the next daemon.
const GRACE: Duration = Duration::from_secs(2);
/// Even if devices keep stopping.
const LIMIT: Duration = Duration::from_secs(10);

impl Host {
    /// A device that does not stop in time is left as a kill would leave it. `announce` is told how
    /// long this may take.
    pub async fn stop(&self, announce: impl Fn(Duration)) -> anyhow::Result<()> {
        let (mut lives, removed): (Vec<Arc<Life>>, _) = {
            let mut roster = self.any_roster();
            roster.is_stopping = true;
            roster.forget_ended();
            let entered = roster.entries.iter().map(|entry| &entry.life);
            (entered.chain(roster.on_trial.values()).cloned().collect(), roster.removed.clone())
        };
        lives.extend(removed);

        announce(HEAD_START + GRACE);
        let slow: Vec<_> = lives.iter().filter_map(give_head_start).collect();
        let (_, saved) = tokio::join!(
            timeout(HEAD_START, gather(slow, HEAD_START)),
            self.saver.outcome(HEAD_START)
        );
        saved.unwrap_or_else(|error| error!("{error:#}"));

        // Those that are stopping by now have had their time.
        let rest: Vec<_> =
            lives.iter().filter(|life| !matches!(life.phase(), Phase::Stopping)).collect();
        rest.iter().for_each(|life| life.order(Order::Exit));
        let ends: Vec<_> = rest.into_iter().map(|life| Arc::clone(life).end()).collect();
        let mut stopped = std::pin::pin!(timeout(LIMIT, gather(ends, GRACE)));
        loop {
            announce(2 * GRACE);
            if timeout(GRACE, &mut stopped).await.is_ok() {
                break;
            }
        }

        let mut failures = lives.iter().filter_map(|life| match life.phase() {
            Phase::Ended(outcome) => outcome.err(),
            _ => Some(format!(
                "{} still waits for its store, and is left to the next daemon",
                life.device().name()
            )),
        });
        let first = failures.next();
        failures.for_each(|cause| error!("{cause}"));
        first.map_or(Ok(()), |cause| Err(anyhow!(cause)))
    }
}

/// `None` for a device that will stop at once.
fn give_head_start(life: &Arc<Life>) -> Option<impl Future<Output = ()> + use<>> {
    let disk = match life.phase() {
        Phase::Running(Controls::Disk(disk)) if disk.is_lagging() => None,
        Phase::Running(Controls::Disk(disk)) if disk.may_sync_slowly() => Some(disk),
        Phase::Stopping => None,
        _ => return None,
    };
    let life = Arc::clone(life);
    Some(async move {
        match disk {
            // The last flush reports a failure again.
            Some(disk) => _ = off_thread(move || disk.sync()).await,
            None => {
                life.order(Order::Exit);
                let _ = life.end().await;
            }
        }
    })
}
