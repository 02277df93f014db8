//! `gangway args`: what a VMM must be given to use some devices.

mod cloud_hypervisor;
mod libvirt;
mod qemu;

use std::path::PathBuf;

use anyhow::{Context, bail};
use gangway_net_backend::MacAddress;

use super::{Daemon, items, parse_listed, print, text};
use crate::config::{self, Device, Mode, Spec, size};
use crate::control::Request;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Vmm {
    Qemu,
    CloudHypervisor,
    Libvirt,
}

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    daemon: Daemon,
    /// Look the devices up in this file, and not in the running daemon
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The names of the VM's disks and ports
    #[arg(required = true, value_name = "DEVICE")]
    devices: Vec<String>,
    #[arg(long)]
    vmm: Vmm,
    /// For an SEV-SNP or TDX guest
    #[arg(long)]
    confidential: bool,
    /// The guest's memory
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = mebibytes)]
    memory: u64,
    /// Leave the memory out, and share it yourself
    #[arg(long, conflicts_with = "memory")]
    devices_only: bool,
    /// For libvirt: print one device alone, for `virsh attach-device` and `detach-device`
    #[arg(long, conflicts_with = "memory")]
    hotplug: bool,
    /// Give the ports no boot ROM
    #[arg(long)]
    no_rom: bool,
    /// Queues for each disk, and pairs for each port, up to its ceiling. At most one for each vCPU
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    queues: u16,
}

fn mebibytes(text: &str) -> Result<u64, &'static str> {
    let bytes = size(text).ok().filter(|bytes| bytes.is_multiple_of(1 << 20));
    bytes.map(|bytes| bytes >> 20).ok_or("expected a size like 512M or 4G")
}

struct Vm {
    memory_mib: Option<u64>,
    is_confidential: bool,
    has_roms: bool,
    disks: Vec<Plug>,
    ports: Vec<Plug>,
}

/// What a VMM needs to know of a device.
struct Plug {
    name: String,
    socket: String,
    vmm_listens: bool,
    queues: u16,
    mac: Option<MacAddress>,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let is_one_for_libvirt = matches!((flags.vmm, &flags.devices[..]), (Vmm::Libvirt, [_]));
    anyhow::ensure!(
        is_one_for_libvirt || !flags.hotplug,
        "--hotplug takes one device, and --vmm libvirt"
    );
    let known = flags.known_devices()?;
    let memory_mib = Some(flags.memory).filter(|_| !flags.devices_only);
    let mut vm = Vm {
        memory_mib,
        is_confidential: flags.confidential,
        has_roms: !flags.no_rom,
        disks: Vec::new(),
        ports: Vec::new(),
    };
    for (position, name) in flags.devices.iter().enumerate() {
        anyhow::ensure!(!flags.devices[..position].contains(name), "{name} is named twice");
        let found = known.iter().find(|(device, _)| device.name() == name);
        let (device, socket) =
            found.with_context(|| format!("there is no device {}", name.escape_debug()))?;
        let (plugs, endpoint, ceiling, mac) = match &device.spec {
            Spec::Blk(blk) => (&mut vm.disks, &blk.endpoint, blk.options.queues, None),
            Spec::Net(net) => (
                &mut vm.ports,
                &net.endpoint,
                net.guest.queue_pairs,
                net.port.macs.first().copied(),
            ),
            Spec::Uplink(_) => bail!("{name} is an uplink, which no VMM connects to"),
        };
        let (vmm_listens, queues) = (endpoint.mode == Mode::Client, flags.queues.min(ceiling));
        plugs.push(Plug { name: name.clone(), socket: socket.clone(), vmm_listens, queues, mac });
    }
    if let (Vmm::CloudHypervisor | Vmm::Libvirt, Some(disk)) =
        (flags.vmm, vm.disks.iter().find(|disk| disk.vmm_listens))
    {
        bail!("this VMM cannot listen for a disk: take mode=client off {}", disk.name);
    }
    for port in vm.ports.iter().filter(|port| port.mac.is_none()) {
        let risk = "so the VMM picks its address, and QEMU picks the same for every VM";
        eprintln!("gangway: warning: {} has no mac=, {risk}", port.name);
    }
    print(&match flags.vmm {
        Vmm::Qemu => for_shell(&qemu::arguments(&vm))?,
        Vmm::CloudHypervisor => for_shell(&cloud_hypervisor::arguments(&vm)?)?,
        Vmm::Libvirt if flags.hotplug => libvirt::lone_device(&vm),
        Vmm::Libvirt => libvirt::xml(&vm),
    })
}

impl Flags {
    /// Each with the full path of its socket.
    fn known_devices(&self) -> anyhow::Result<Vec<(Device, String)>> {
        if let Some(path) = &self.config {
            let with_socket = |device: Device| {
                let socket = device.endpoint().map(|it| it.socket.to_string_lossy().into_owned());
                (device, socket.unwrap_or_default())
            };
            return Ok(config::read_file(path)?.devices.into_iter().map(with_socket).collect());
        }
        let parse = |listed: &serde_json::Value| {
            Ok((parse_listed(listed)?, text(&listed["socket"]).to_owned()))
        };
        items(&self.daemon.ask(&Request::List { name: None })?, "devices").map(parse).collect()
    }
}

/// Words that need no quotes get none, so that `$(gangway args ...)` works with plain paths.
fn for_shell(words: &[String]) -> anyhow::Result<String> {
    let is_plain = |word: &str| {
        word.chars().all(|letter| letter.is_alphanumeric() || "-_./:,=+@".contains(letter))
    };
    let quote = |word: &String| {
        if is_plain(word) { Ok(word.clone()) } else { shlex::try_quote(word).map(Into::into) }
    };
    Ok(words.iter().map(quote).collect::<Result<Vec<String>, _>>()?.join(" ") + "\n")
}
