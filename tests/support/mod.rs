//! What the black-box tests share.

mod checks;
mod control;
mod dirty_log;
mod disk;
mod echoes;
mod fake_store;
mod guest_load;
mod host;
mod images;
mod linux;
mod neighbour;
mod shared_memory;
mod stores;
mod tenant_tool;

pub use checks::*;
pub use control::*;
pub use dirty_log::*;
pub use disk::*;
pub use echoes::*;
pub use fake_store::*;
pub use gangway_rig::frames::*;
pub use gangway_rig::memory::*;
pub use gangway_rig::nic::*;
pub use guest_load::*;
pub use host::*;
pub use images::*;
pub use linux::*;
pub use neighbour::*;
pub use shared_memory::*;
pub use stores::*;
pub use tenant_tool::*;
