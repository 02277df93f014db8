//! Pauses, snapshots and moves of running disks. Each runs on a thread that may block.

mod copier;
mod draft;
mod relocation;
mod snapshot;
mod subject;

pub use relocation::Relocation;
pub use snapshot::snapshot;
pub use subject::{Subject, pause};
