//! What the daemon is asked to serve, from its flags and its file.

mod blk;
mod clashes;
mod device;
mod endpoint;
mod fields;
mod file;
mod flags;
mod keys;
mod moves;
mod net;
mod settings;
mod share;
mod values;
mod warnings;

pub use blk::{BlkSpec, StoreSpec};
pub use clashes::{Claims, Whereabouts};
pub use device::{Device, Kind, Origin, Spec};
pub use endpoint::{EndpointSpec, Mode};
pub use file::{Config, read as read_file};
pub use flags::Flags;
pub use keys::{
    Changes, Keys, NO_SPACES, Values, anchor_paths, is_repeatable, parse_keys, spell_keys,
};
pub use moves::{after_move, follow_move};
pub use net::{NetSpec, UplinkKind, UplinkSpec};
pub use settings::Settings;
pub use values::{CpuList, size};
pub use warnings::warnings;
