//! Waits for what a daemon that has just been killed still holds.

use std::time::{Duration, Instant};

pub const BUSY_PATIENCE: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_millis(5);

/// Keeps trying for a few seconds. The kernel closes a file only once all I/O on it has ended,
/// which can be well after its owner's exit.
pub fn while_busy<T, E>(
    attempt: impl Fn() -> Result<T, E>,
    is_busy: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let deadline = Instant::now() + BUSY_PATIENCE;
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                std::thread::sleep(INTERVAL);
            }
            outcome => return outcome,
        }
    }
}
