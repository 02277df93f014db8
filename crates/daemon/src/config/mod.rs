//! What the daemon is asked to serve, from its flags and its file.

mod blk;
mod clashes;
mod device;
mod endpoint;
mod fields;
mod file;
mod keys;
mod moves;
mod net;
mod settings;
mod share;
mod values;
mod warnings;

use std::path::PathBuf;

pub use blk::{BlkSpec, StoreSpec};
pub use clashes::{Claims, Whereabouts};
pub use device::{Device, Kind, Origin, Spec};
pub use endpoint::{EndpointSpec, Mode};
pub use file::read as read_file;
pub use keys::{
    Changes, Keys, NO_SPACES, Values, anchor_paths, is_repeatable, parse_keys, spell_keys,
};
pub use moves::{after_move, follow_move};
pub use net::{NetSpec, UplinkKind, UplinkSpec};
pub use settings::Settings;
pub use values::{CpuList, size};
pub use warnings::warnings;

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// Read settings and devices from a TOML file. Flags override its settings
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// Serve a disk
    #[arg(long, value_name = "SPEC", value_parser = Device::parser(Kind::Blk))]
    blk: Vec<Device>,
    /// Serve a network port
    #[arg(long, value_name = "SPEC", value_parser = Device::parser(Kind::Net))]
    net: Vec<Device>,
    /// Join a switch to the host or a NIC
    #[arg(long, value_name = "SPEC", value_parser = Device::parser(Kind::Uplink))]
    uplink: Vec<Device>,
}

#[derive(Default)]
pub struct Config {
    pub settings: Settings,
    pub devices: Vec<Device>,
}

impl Flags {
    /// Reads the file, and touches nothing that it names.
    pub fn load(&self) -> anyhow::Result<Config> {
        let file = self.config.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let mut devices = [&self.blk[..], &self.net, &self.uplink].concat();
        devices.extend(file.devices);
        Ok(Config { settings: self.settings.clone().or(file.settings), devices })
    }
}
