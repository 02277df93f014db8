//! Runs work that may block, and may do so for ever, off the thread that runs the daemon's tasks.
//!
//! Each piece gets a thread of its own, so that none waits behind one that hangs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Keeps thousands of devices from starting their threads at once. Slow work gives its place up.
static PLACES: Semaphore = Semaphore::const_new(32);
const LEASE: Duration = Duration::from_millis(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Starts a thread, and returns where its result arrives. At the limit on threads, it calls
/// `on_limit` and waits.
pub async fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
    on_limit: impl FnOnce(),
) -> oneshot::Receiver<T> {
    let ((sender, result), runtime) = (oneshot::channel(), Handle::current());
    // A thread that cannot be started takes its closure with it.
    let (errand, mut on_limit) = (Arc::new(Mutex::new(Some((work, sender)))), Some(on_limit));
    loop {
        let (errand, runtime) = (Arc::clone(&errand), runtime.clone());
        let run = move || {
            let errand = errand.lock().ok().and_then(|mut errand| errand.take());
            let (work, sender) = errand.expect("only one thread is started");
            let _for_sockets = runtime.enter();
            // Nobody may be waiting any more.
            let _ = sender.send(work());
        };
        if std::thread::Builder::new().name(name.into()).spawn(run).is_ok() {
            return result;
        }
        on_limit.take().into_iter().for_each(|on_limit| on_limit());
        sleep(RETRY_INTERVAL).await;
    }
}

pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let place = PLACES.acquire().await;
    let mut result = spawn("control", work, || ()).await;
    let result = match timeout(LEASE, &mut result).await {
        Ok(result) => result,
        Err(_) => {
            drop(place);
            result.await
        }
    };
    result.expect("the work does not panic")
}

/// Runs the futures side by side, until none has ended for `patience`. Returns their results in
/// order, with `None` for the rest, which are dropped.
pub async fn gather<T: Send + 'static>(
    futures: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
    patience: Duration,
) -> Vec<Option<T>> {
    let numbered = futures.into_iter().enumerate();
    let mut tasks: JoinSet<(usize, T)> =
        numbered.map(|(position, future)| async move { (position, future.await) }).collect();
    let mut results: Vec<Option<T>> = (0..tasks.len()).map(|_| None).collect();
    while let Ok(Some(ended)) = timeout(patience, tasks.join_next()).await {
        let (position, result) = ended.expect("the futures do not panic");
        results[position] = Some(result);
    }
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_hangs_holds_up_none_that_comes_later() {
        let (gate, waiter) = std::sync::mpsc::channel::<()>();
        let waiter = Arc::new(Mutex::new(waiter));
        let work = |number| {
            let waiter = Arc::clone(&waiter);
            off_thread(move || number >= 100 || waiter.lock().unwrap().recv().is_ok())
        };
        let results = gather((0..102).map(work), Duration::from_secs(2)).await;
        assert_eq!(results[98..], [None, None, Some(true), Some(true)]);
        drop(gate);
    }
}
