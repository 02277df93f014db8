//! The flags that say what to serve.

use std::path::PathBuf;

use super::file::{self, Config};
use super::{Device, Kind, Settings};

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

impl Flags {
    /// Reads the file, and touches nothing that it names.
    pub fn load(&self) -> anyhow::Result<Config> {
        let file = self.config.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let mut devices = [&self.blk[..], &self.net, &self.uplink].concat();
        devices.extend(file.devices);
        Ok(Config { settings: self.settings.clone().or(file.settings), devices })
    }
}
