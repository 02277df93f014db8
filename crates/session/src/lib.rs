//! The back end's side of a vhost-user connection, for any type of [`Device`].

mod condition;
mod config_notice;
mod connection;
mod counters;
mod device;
mod error;
mod handler;
mod moderation;
mod retry;
mod state;
mod status;
mod version;
mod virtqueue;

pub use condition::{Condition, Trouble};
pub use config_notice::ConfigNotice;
pub use connection::serve;
pub use counters::Counter;
pub use device::{Arrival, Device, Features};
pub use moderation::MaxDelay;
pub use retry::{BUSY_PATIENCE, while_busy};
pub use status::DeviceStatus;
pub use virtqueue::Virtqueue;
