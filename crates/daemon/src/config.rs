//! What the daemon is asked to serve.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::bail;
use gangway_blk_backend::SERIAL_LEN;
use gangway_net_backend::MacAddress;

use crate::spec::{CpuList, Fields, number_in, on_off, size};

/// vhost-user names a queue's notifiers with one byte.
const MAX_VIRTQUEUES: u16 = 256;
/// Each pair can make the daemon hold 2 MiB, and no VMM's default is more than one.
const DEFAULT_QUEUE_PAIRS: u16 = 32;
/// With its header and status, such a request fills QEMU's default ring.
const DEFAULT_SEG_MAX: u32 = 126;
const DEFAULT_SWITCH: &str = "default";

#[derive(clap::Args)]
pub struct Config {
    /// The CPUs to poll on, one thread each, like 2,4-7 [default: the last one]
    #[arg(long, value_name = "LIST")]
    pub poll_cpus: Option<CpuList>,
    /// Listen here for `gangway stats`
    #[arg(long, value_name = "SOCKET")]
    pub control: Option<PathBuf>,
    /// Serve a disk
    #[arg(long, value_name = "SPEC")]
    pub blk: Vec<BlkSpec>,
    /// Serve a network port
    #[arg(long, value_name = "SPEC")]
    pub net: Vec<NetSpec>,
    /// Join a switch to the host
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
        if let Some(tap) = repeated(self.uplink.iter().map(|uplink| &uplink.tap)) {
            bail!("the TAP {tap} is used twice");
        }
        let names = endpoints
            .map(|endpoint| &endpoint.name)
            .chain(self.uplink.iter().map(|uplink| &uplink.name));
        if let Some(name) = repeated(names) {
            bail!("two devices are named {name}; tell them apart with name=");
        }
        if let Some((mac, switch)) =
            repeated(self.net.iter().filter_map(|net| Some((net.mac?, &net.switch))))
        {
            bail!("two ports of the switch {switch} have mac={mac}");
        }
        Ok(())
    }
}

fn repeated<T: Copy + Eq + Hash>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let mut seen = HashSet::new();
    items.find(|&item| !seen.insert(item))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Server,
    Client,
}

/// The keys that every vhost-user device has.
#[derive(Clone)]
pub struct EndpointSpec {
    pub socket: PathBuf,
    pub name: String,
    pub mode: Mode,
}

impl EndpointSpec {
    /// The inner error waits until unknown keys have been reported, since a misspelling explains it.
    fn take(fields: &mut Fields) -> Result<Result<Self, &'static str>, String> {
        let socket: Option<PathBuf> = fields.take("socket")?;
        let name = fields.take("name")?;
        let mode = fields.take_with("mode", |text| match text {
            "server" => Ok(Mode::Server),
            "client" => Ok(Mode::Client),
            _ => Err("expected server or client"),
        })?;
        let stem = |socket: &Path| {
            socket.file_stem().unwrap_or(socket.as_os_str()).to_string_lossy().into_owned()
        };
        Ok(socket.ok_or("socket= is missing").map(|socket| Self {
            name: name.unwrap_or_else(|| stem(&socket)),
            socket,
            mode: mode.unwrap_or(Mode::Server),
        }))
    }
}

#[derive(Clone)]
pub enum StoreSpec {
    Image { path: PathBuf, direct: Option<bool> },
    Null { len: u64 },
}

#[derive(Clone)]
pub struct BlkSpec {
    pub endpoint: EndpointSpec,
    pub store: StoreSpec,
    pub read_only: bool,
    pub queues: u16,
    pub serial: String,
    pub seg_max: u32,
    pub size_max: Option<u32>,
}

impl FromStr for BlkSpec {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let mut fields: Fields = spec.parse()?;
        let endpoint = EndpointSpec::take(&mut fields)?;
        let path = fields.take("path")?;
        let null = fields.take_with("null", size)?;
        let direct = fields.take_with("direct", on_off)?;
        let read_only = fields.take_with("readonly", on_off)?.unwrap_or(false);
        // QEMU's default is one for each vCPU.
        let queues =
            fields.take_with("queues", number_in(1..=MAX_VIRTQUEUES))?.unwrap_or(MAX_VIRTQUEUES);
        let serial = fields.take_with("serial", |text| match text.len() {
            ..=SERIAL_LEN => Ok(text.to_owned()),
            _ => Err(format!("expected at most {SERIAL_LEN} bytes")),
        })?;
        let seg_max = fields.take_with("seg-max", number_in(1..=1024))?.unwrap_or(DEFAULT_SEG_MAX);
        let size_max = fields.take_with("size-max", |text| match size(text)? {
            ..4096 => Err("expected at least 4K"),
            // libblkio multiplies the two into an `i32`.
            bytes if bytes > i32::MAX as u64 / u64::from(seg_max) => {
                Err("times seg-max, it must stay under 2G")
            }
            bytes => Ok(bytes as u32),
        })?;
        fields.finish()?;

        let endpoint = endpoint?;
        let store = match (path, null) {
            (Some(path), None) => StoreSpec::Image { path, direct },
            (None, Some(len)) if direct.is_none() => StoreSpec::Null { len },
            (None, Some(_)) => return Err("direct= goes with path=, not null=".into()),
            _ => return Err("give either path= or null=".into()),
        };
        let serial = serial.unwrap_or_else(|| endpoint.name.clone());
        Ok(Self { endpoint, store, read_only, queues, serial, seg_max, size_max })
    }
}

#[derive(Clone)]
pub struct NetSpec {
    pub endpoint: EndpointSpec,
    pub queue_pairs: u16,
    pub switch: String,
    pub mac: Option<MacAddress>,
    pub coalesce: bool,
}

impl FromStr for NetSpec {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let mut fields: Fields = spec.parse()?;
        let endpoint = EndpointSpec::take(&mut fields)?;
        let queue_pairs = fields
            .take_with("queues", number_in(1..=MAX_VIRTQUEUES / 2))?
            .unwrap_or(DEFAULT_QUEUE_PAIRS);
        let switch = fields.take("switch")?.unwrap_or_else(|| DEFAULT_SWITCH.to_owned());
        let mac = fields.take("mac")?;
        let coalesce = fields.take_with("coalesce", on_off)?.unwrap_or(true);
        fields.finish()?;
        Ok(Self { endpoint: endpoint?, queue_pairs, switch, mac, coalesce })
    }
}

#[derive(Clone)]
pub struct UplinkSpec {
    pub tap: String,
    pub name: String,
    pub switch: String,
}

impl FromStr for UplinkSpec {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let mut fields: Fields = spec.parse()?;
        let tap: Option<String> = fields.take("tap")?;
        let name = fields.take("name")?;
        let switch = fields.take("switch")?.unwrap_or_else(|| DEFAULT_SWITCH.to_owned());
        fields.finish()?;
        let tap = tap.ok_or("tap= is missing")?;
        Ok(Self { name: name.unwrap_or_else(|| tap.clone()), tap, switch })
    }
}
