//! The daemon ends, in any way, and another takes its place.

mod disks;
mod flood;
mod linux;
mod logs;
mod ports;

use std::time::{Duration, Instant};

/// Keeps calling `work` for up to two milliseconds.
fn for_a_random_while(mut work: impl FnMut()) {
    let end = Instant::now() + Duration::from_micros(fastrand::u64(..2000));
    work();
    while Instant::now() < end {
        work();
    }
}
