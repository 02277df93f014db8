//! Pauses and snapshots, and the watch that is kept over any copy.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use gangway_blk_backend::{Operation, Purpose, Subject};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Host;
use crate::sandbox;
use crate::threads::off_thread;

const DEFAULT_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// For a thread to delete what it has written, once its operation has ended.
const CLEAN_UP: Duration = Duration::from_secs(2);

/// Tells whether the client that has asked is gone.
pub type HasLeft<'a> = &'a (dyn Fn() -> bool + Sync);

impl Host {
    pub async fn pause(
        &self,
        names: Vec<String>,
        limit: Option<Duration>,
    ) -> anyhow::Result<Value> {
        let limit = limit.unwrap_or(DEFAULT_PAUSE);
        ensure!(
            !limit.is_zero() && limit <= LONGEST_PAUSE,
            "a pause can last from 1 ms to an hour"
        );
        let subjects =
            self.begin(Purpose::Pause, names.iter().map(|name| (name, PathBuf::new())))?;
        let operations = operations_of(&subjects);
        let paused =
            supervise(&operations, &|| false, move || gangway_blk_backend::pause(&subjects));
        paused.await.context("nothing is paused")?;
        for (name, operation) in names.iter().cloned().zip(operations) {
            info!("{name}: paused");
            tokio::spawn(async move {
                sleep(limit).await;
                if operation.cancel("its pause has timed out") {
                    warn!("{name}: its pause has timed out");
                }
            });
        }
        Ok(json!({ "names": names, "timeout_ms": limit.as_millis() as u64 }))
    }

    /// Fails if any of the disks has not been still since its pause, and resumes the others all the same.
    pub fn resume(&self, names: Vec<String>) -> anyhow::Result<Value> {
        let resume = |name: &String| {
            let pause = self.disk(name)?.operation().filter(|it| it.purpose == Purpose::Pause);
            let pause = pause.with_context(|| format!("{name} is not paused"))?;
            pause.ensure_running().with_context(|| format!("{name} is no longer paused"))?;
            pause.cancel("it has been resumed");
            info!("{name}: resumed");
            Ok(())
        };
        names
            .iter()
            .map(resume)
            .fold(Ok(()), anyhow::Result::and)
            .map(|()| json!({ "names": names }))
    }

    pub fn cancel(&self, name: &str) -> anyhow::Result<Value> {
        let copy = self.disk(name)?.operation().filter(|it| it.purpose != Purpose::Pause);
        ensure!(
            copy.is_some_and(|it| it.cancel("it was cancelled")),
            "{name} has no copy to cancel"
        );
        Ok(json!({ "name": name }))
    }

    pub async fn snapshot(
        &self,
        files: Vec<(String, PathBuf)>,
        may_reflink: bool,
        has_left: HasLeft<'_>,
    ) -> anyhow::Result<Value> {
        let subjects =
            self.begin(Purpose::Snapshot, files.iter().map(|(name, path)| (name, path.clone())))?;
        let (operations, pollers) = (operations_of(&subjects), self.world.workshop.pollers.clone());
        let work = move || {
            gangway_blk_backend::snapshot(&subjects, may_reflink, &pollers, || {
                _ = sandbox::drop_capabilities()
            })
        };
        let reflinks =
            supervise(&operations, has_left, work).await.context("there is no snapshot")?;
        let describe = |((name, path), is_reflink): ((String, PathBuf), bool)| {
            info!("{name}: has a snapshot in {path:?}");
            json!({ "name": name, "path": path, "reflink": is_reflink })
        };
        Ok(json!({ "files": files.into_iter().zip(reflinks).map(describe).collect::<Vec<_>>() }))
    }

    /// On all of the disks, or on none.
    pub(super) fn begin<'a>(
        &self,
        purpose: Purpose,
        disks: impl Iterator<Item = (&'a String, PathBuf)>,
    ) -> anyhow::Result<Vec<Subject>> {
        let mut subjects: Vec<Subject> = Vec::new();
        for (name, path) in disks {
            let begin = |disk| Subject::begin(disk, purpose, path).context(name.clone());
            let begun = self.disk(name).and_then(begin);
            let undo =
                |_: &_| subjects.iter().for_each(|it| _ = it.operation.cancel("it never began"));
            let subject = begun.inspect_err(undo)?;
            subjects.push(subject);
        }
        ensure!(!subjects.is_empty(), "no disk is named");
        Ok(subjects)
    }
}

fn operations_of(subjects: &[Subject]) -> Vec<Arc<Operation>> {
    subjects.iter().map(|subject| Arc::clone(&subject.operation)).collect()
}

/// Does `work` on a thread. If that hangs, the guests still go on, and the client gets its answer.
pub(super) async fn supervise<T: Send + 'static>(
    operations: &[Arc<Operation>],
    has_left: HasLeft<'_>,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let cancel = |cause: &str| operations.iter().for_each(|operation| _ = operation.cancel(cause));
    let mut task = tokio::spawn(off_thread(work));
    let outcome = loop {
        if let Ok(outcome) = timeout(LOOK_INTERVAL, &mut task).await {
            break outcome?;
        }
        operations.iter().for_each(|operation| operation.supervise(Instant::now()));
        if has_left() {
            cancel("its client has left");
        }
        if let Some(cause) = operations.iter().find_map(|operation| operation.cancellation()) {
            cancel(&cause);
            let _ = timeout(CLEAN_UP, task).await;
            break Err(io::Error::other(cause));
        }
    };
    outcome.inspect_err(|error| cancel(&error.to_string()))
}
