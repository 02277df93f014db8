//! Keeps the state file up to date, and keeps trying if it cannot.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{error, info};

use super::state::{self, Saved};
use crate::config::Settings;
use crate::threads::off_thread;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The devices to save, and a number that grows with each change to them.
type Draft = (u64, Arc<[Saved]>);
/// The number of the last draft that was tried, and how that went.
type Receipt = (u64, Result<(), String>);

pub(super) struct Saver {
    path: Option<PathBuf>,
    /// The default is beside the control socket, where no image lies.
    needs_reserve: bool,
    drafts: watch::Sender<Draft>,
    receipts: watch::Sender<Receipt>,
}

impl Saver {
    /// `saved` is what the file has.
    pub(super) fn new(settings: &Settings, saved: &[Saved]) -> Self {
        Self {
            path: settings.state_file(),
            needs_reserve: settings.state.is_some(),
            drafts: watch::Sender::new((0, saved.into())),
            receipts: watch::Sender::new((0, Ok(()))),
        }
    }

    /// Call it once this daemon is sure to be the file's only one.
    pub(super) fn start(&self) {
        if let Some(path) = self.path.clone() {
            let (drafts, receipts) = (self.drafts.subscribe(), self.receipts.clone());
            tokio::spawn(keep_saving(path, self.needs_reserve, drafts, receipts));
        }
    }

    /// Takes the devices over at once. They are saved as soon as that is possible.
    pub(super) fn save(&self, devices: Vec<Saved>) {
        self.drafts.send_if_modified(|(number, draft)| {
            let differs = **draft != *devices;
            if differs {
                (*number, *draft) = (*number + 1, devices.into());
            }
            differs
        });
    }

    /// Waits for the attempt to save all so far.
    pub(super) async fn outcome(&self, patience: Duration) -> anyhow::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let (wanted, mut receipts) = (self.drafts.borrow().0, self.receipts.subscribe());
        match timeout(patience, receipts.wait_for(|(tried, _)| *tried >= wanted)).await {
            Ok(Ok(receipt)) => receipt.1.clone().map_err(anyhow::Error::msg),
            _ => Err(anyhow!("cannot save the change in {}: no answer yet", path.display())),
        }
    }
}

async fn keep_saving(
    path: PathBuf,
    needs_reserve: bool,
    mut drafts: watch::Receiver<Draft>,
    receipts: watch::Sender<Receipt>,
) {
    let (_, mut stored) = drafts.borrow().clone();
    if needs_reserve {
        let path = path.clone();
        // The first change reports what is wrong with the file.
        let _ = off_thread(move || state::reserve(&path)).await;
    }
    while drafts.changed().await.is_ok() {
        loop {
            let ((number, draft), path) = (drafts.borrow_and_update().clone(), path.clone());
            let outcome = match (draft == stored, Arc::clone(&draft)) {
                (true, _) => Ok(()),
                (false, draft) => off_thread(move || state::save(&path, &draft)).await,
            };
            let outcome = outcome.map_err(|error| format!("{error:#}"));
            match (receipts.send_replace((number, outcome.clone())).1, &outcome) {
                (Ok(()), Err(cause)) => error!("{cause}"),
                (Err(_), Ok(())) => info!("the state file is up to date again"),
                _ => {}
            }
            if outcome.is_ok() {
                stored = draft;
                break;
            }
            let _ = timeout(RETRY_INTERVAL, drafts.changed()).await;
        }
    }
}
