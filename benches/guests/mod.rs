//! Linux guests under QEMU.

mod ablation;
mod built_in;
mod clients;
mod encrypted;
mod placement;
mod plain;
mod remedies;
pub mod sealed;
mod site;
pub mod stock;

pub use ablation::ablation;
pub use encrypted::ENCRYPTED;
pub use placement::placement;
pub use plain::{INTERRUPTED, POLLED};
pub use remedies::{coalescing, moderation, polling};
pub use site::Uplink;
