//! Finds devices that would get in each other's way.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use gangway_net_backend::{Attachment, Location, MacAddress};

use super::{Device, Settings};

/// What a device's paths lead to, so that two ways to write one path are seen to be the same. The
/// default stands in for a file system that does not answer.
#[derive(Clone, Default)]
pub struct Whereabouts {
    socket: Option<PathBuf>,
    /// By device and inode.
    pub image: Option<(u64, u64)>,
}

impl Whereabouts {
    /// It may block.
    pub fn look_up(device: &Device) -> Self {
        let file = device.image().and_then(|(path, _)| path.metadata().ok());
        Self {
            socket: device.endpoint().and_then(|endpoint| real_path(&endpoint.socket)),
            image: file.map(|file| match file.file_type().is_block_device() {
                true => (file.rdev(), 0),
                false => (file.dev(), file.ino()),
            }),
        }
    }
}

/// `None` if its directory does not exist.
fn real_path(socket: &Path) -> Option<PathBuf> {
    Some(socket.with_file_name(".").canonicalize().ok()?.join(socket.file_name()?))
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Claim {
    Socket(PathBuf),
    Interface(Location),
    Address(MacAddress, String),
    Image((u64, u64)),
}

/// A claim, with the key that makes it and what to say if it is taken.
struct Want {
    claim: Claim,
    /// Those who name the same circle may share it.
    circle: Option<String>,
    key: &'static str,
    complaint: String,
}

pub struct Clash {
    /// Who has what was wanted.
    pub holder: usize,
    pub error: anyhow::Error,
}

/// What devices have taken. The caller gives each a number.
#[derive(Clone)]
pub struct Claims {
    /// Each with the circle that shares it.
    holders: HashMap<Claim, (Option<String>, BTreeSet<usize>)>,
    by_holder: HashMap<usize, Vec<Claim>>,
}

impl Claims {
    /// The daemon itself.
    const DAEMON: usize = usize::MAX;

    /// It looks at the control socket's directory.
    pub fn new(settings: &Settings) -> Self {
        let claim = |path: &PathBuf| {
            (Claim::Socket(real_path(path).unwrap_or(path.clone())), (None, [Self::DAEMON].into()))
        };
        Self { holders: settings.control.iter().map(claim).collect(), by_holder: HashMap::new() }
    }

    /// Refuses a set of devices if any two clash, or have one name.
    pub fn check<'a>(
        mut self,
        devices: impl IntoIterator<Item = (&'a Device, &'a Whereabouts)>,
    ) -> anyhow::Result<()> {
        let mut names = HashSet::new();
        for (holder, (device, whereabouts)) in devices.into_iter().enumerate() {
            self.set(holder, device, whereabouts).map_err(|clash| clash.error)?;
            if !names.insert(device.name()) {
                let complaint = "tell them apart with name=";
                let name = device.name();
                return Err(
                    device.blame("name", format!("two devices are named {name}; {complaint}"))
                );
            }
        }
        Ok(())
    }

    /// Gives `holder` all that `device` needs in place of what it had, or changes nothing.
    pub fn set(
        &mut self,
        holder: usize,
        device: &Device,
        whereabouts: &Whereabouts,
    ) -> Result<(), Clash> {
        let wants = wants(device, whereabouts);
        for Want { claim, circle, key, complaint } in &wants {
            if let Some((sharers, holders)) = self.holders.get(claim)
                && (circle.is_none() || circle != sharers)
                && let Some(&other) = holders.iter().find(|&&other| other != holder)
            {
                return Err(Clash { holder: other, error: device.blame(key, complaint) });
            }
        }
        self.release(holder);
        for Want { claim, circle, .. } in wants {
            self.holders.entry(claim.clone()).or_insert((circle, [].into())).1.insert(holder);
            self.by_holder.entry(holder).or_default().push(claim);
        }
        Ok(())
    }

    pub fn release(&mut self, holder: usize) {
        for claim in self.by_holder.remove(&holder).unwrap_or_default() {
            if let Some((_, holders)) = self.holders.get_mut(&claim)
                && holders.remove(&holder)
                && holders.is_empty()
            {
                self.holders.remove(&claim);
            }
        }
    }
}

fn wants(device: &Device, whereabouts: &Whereabouts) -> Vec<Want> {
    let mut wants = Vec::new();
    let mut want = |claim, circle, key, complaint| {
        wants.push(Want { claim, circle, key, complaint });
    };
    if let Some(path) = device.endpoint().map(|endpoint| &endpoint.socket) {
        let claim = Claim::Socket(whereabouts.socket.as_ref().unwrap_or(path).clone());
        want(claim, None, "socket", format!("the socket {} is used twice", path.display()));
    }
    if let Some(((path, options), file)) = device.image().zip(whereabouts.image)
        && options.lock
        && !options.is_incoming
    {
        let complaint = "is used twice; to share it, set readonly=on or lock=off";
        let complaint = format!("the image {} {complaint}", path.display());
        want(Claim::Image(file), options.read_only.then(String::new), "path", complaint);
    }
    if let Some(port) = device.port()
        && let Attachment::Switch(switch) = &port.attachment
    {
        for (position, &mac) in port.macs.iter().enumerate() {
            let circle = (position > 0).then(|| device.tenant().to_owned());
            let proviso =
                circle.as_ref().map_or("", |_| ", and only a tenant's further ones can be shared");
            let complaint = format!("two ports of the switch {switch} have mac={mac}{proviso}");
            want(Claim::Address(mac, switch.clone()), circle, "mac", complaint);
        }
    }
    if let Some((interface, kind)) = device.interface() {
        let complaint = format!("the interface {interface} is used twice");
        want(Claim::Interface(interface.clone()), None, kind.key(), complaint);
    }
    wants
}
