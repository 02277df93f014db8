//! What the daemon is asked to serve.

mod blk;
mod endpoint;
mod net;
mod spec;

use std::collections::HashSet;
use std::hash::Hash;
use std::path::PathBuf;

use anyhow::bail;
pub use blk::{BlkSpec, StoreSpec};
pub use endpoint::{EndpointSpec, Mode};
pub use net::{NetSpec, UplinkKind, UplinkSpec};
use spec::CpuList;
pub use spec::size;

#[derive(clap::Args)]
pub struct Config {
    /// The CPUs to poll on, one thread each, like 2,4-7 [default: the last one]
    #[arg(long, value_name = "LIST")]
    pub poll_cpus: Option<CpuList>,
    /// Listen here for `gangway stats` and `gangway resize`
    #[arg(long, value_name = "SOCKET")]
    pub control: Option<PathBuf>,
    /// Serve a disk
    #[arg(long, value_name = "SPEC")]
    pub blk: Vec<BlkSpec>,
    /// Serve a network port
    #[arg(long, value_name = "SPEC")]
    pub net: Vec<NetSpec>,
    /// Join a switch to the host or a NIC
    #[arg(long, value_name = "SPEC")]
    pub uplink: Vec<UplinkSpec>,
}

impl Config {
    /// Refuses devices that would get in each other's way.
    pub fn check(&self) -> anyhow::Result<()> {
        let endpoints = self
            .blk
            .iter()
            .map(|blk| &blk.endpoint)
            .chain(self.net.iter().map(|net| &net.endpoint));
        if let Some(socket) =
            repeated(endpoints.clone().map(|endpoint| &endpoint.socket).chain(&self.control))
        {
            bail!("the socket {} is used twice", socket.display());
        }
        if let Some(interface) = repeated(self.uplink.iter().map(|uplink| &uplink.interface)) {
            bail!("the interface {interface} is used twice");
        }
        let names = endpoints
            .map(|endpoint| &endpoint.name)
            .chain(self.uplink.iter().map(|uplink| &uplink.name));
        if let Some(name) = repeated(names) {
            bail!("two devices are named {name}; tell them apart with name=");
        }
        if let Some((mac, switch)) =
            repeated(self.net.iter().filter_map(|net| Some((net.port.mac?, &net.port.switch))))
        {
            bail!("two ports of the switch {switch} have mac={mac}");
        }
        Ok(())
    }

    /// What is allowed, but seldom meant.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let is_shared = |switch: &str| {
            let uplinks = self.uplink.iter().map(|uplink| &uplink.port);
            let ports = self.net.iter().map(|net| &net.port).chain(uplinks);
            ports.filter(|port| port.switch == switch).count() > 1
        };
        let unbound = self.net.iter().filter(|net| net.port.mac.is_none());
        unbound.filter(move |net| is_shared(&net.port.switch)).map(|net| {
            format!(
                "{}: shares the switch {} and has no mac=, so it can pose as other stations",
                net.endpoint.name, net.port.switch
            )
        })
    }
}

fn repeated<T: Copy + Eq + Hash>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let mut seen = HashSet::new();
    items.find(|&item| !seen.insert(item))
}
