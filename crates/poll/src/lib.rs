//! Pinned busy-poll threads, each with one io_uring for storage and for sleep.
//!
//! A [`Task`] moves to a poller by value, and comes back the same way. The poller gives it turns
//! for as long as it finds work and a little longer, then parks it until one of its files becomes
//! readable, its I/O completes, its waker is used or its alarm is due. A poller whose tasks are all
//! parked sleeps. Each task has an [`Account`], and turns go to tenants by their weights.

mod account;
mod callers;
mod doorbell;
mod eventfd;
mod fair;
mod handle;
mod meter;
mod pool;
mod rate;
mod reactor;
mod ring;
mod schedule;
mod spin;
mod submitters;
mod task;
mod transfer;
mod worker;

pub use account::{Account, TenantId};
pub use eventfd::signal_eventfd;
pub use handle::{Poller, TaskHandle};
pub use meter::Meter;
pub use pool::{Pool, StartError};
pub use rate::{Cost, Gate, Throttle};
pub use spin::Spin;
pub use task::{Context, Task, TaskId};
pub use transfer::{Call, Memory, Proxy, Scratch, Start, Transfer};
