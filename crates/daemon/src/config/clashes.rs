//! Finds devices that would get in each other's way.

use std::collections::HashMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use gangway_blk_backend::ImageOptions;
use gangway_net_backend::MacAddress;

use super::{BlkSpec, Device, Settings, Spec, StoreSpec};

#[derive(PartialEq, Eq, Hash)]
enum Claim {
    Name(String),
    Socket(PathBuf),
    Interface(String),
    Address(MacAddress, String),
    /// By device and inode.
    Image(u64, u64),
}

/// What the devices so far have taken, each with whether others may share it.
pub struct Claims(HashMap<Claim, bool>);

impl Claims {
    pub fn new(settings: &Settings) -> Self {
        Self(settings.control.iter().map(|path| (socket(path), false)).collect())
    }

    /// Takes all that `device` needs, or nothing.
    pub fn add(&mut self, device: &Device) -> anyhow::Result<()> {
        let mut wanted = Vec::new();
        let mut want = |claim, is_shared: bool, key, complaint: String| {
            if self.0.get(&claim).is_some_and(|&others_share| !(others_share && is_shared)) {
                return Err(device.blame(key, complaint));
            }
            wanted.push((claim, is_shared));
            Ok(())
        };
        if let Some(path) = device.endpoint().map(|endpoint| &endpoint.socket) {
            want(
                socket(path),
                false,
                "socket",
                format!("the socket {} is used twice", path.display()),
            )?;
        }
        match &device.spec {
            Spec::Blk(BlkSpec { store: StoreSpec::Image { path, options }, .. }) => {
                if let Some(claim) = image(path, options) {
                    let complaint = "is used twice; to share it, set readonly=on or lock=off";
                    want(
                        claim,
                        options.read_only,
                        "path",
                        format!("the image {} {complaint}", path.display()),
                    )?;
                }
            }
            Spec::Blk(_) => {}
            Spec::Net(net) => {
                if let (Some(mac), switch) = (net.port.mac, &net.port.switch) {
                    let complaint = format!("two ports of the switch {switch} have mac={mac}");
                    want(Claim::Address(mac, switch.clone()), false, "mac", complaint)?;
                }
            }
            Spec::Uplink(uplink) => {
                let complaint = format!("the interface {} is used twice", uplink.interface);
                want(
                    Claim::Interface(uplink.interface.clone()),
                    false,
                    uplink.kind.key(),
                    complaint,
                )?;
            }
        }
        let complaint =
            format!("two devices are named {}; tell them apart with name=", device.name());
        want(Claim::Name(device.name().to_owned()), false, "name", complaint)?;
        self.0.extend(wanted);
        Ok(())
    }
}

/// The same for every way to write the path, if its directory exists.
fn socket(path: &Path) -> Claim {
    let directory = path.with_file_name(".").canonicalize().ok();
    let real = directory.zip(path.file_name()).map(|(directory, name)| directory.join(name));
    Claim::Socket(real.unwrap_or_else(|| path.to_owned()))
}

fn image(path: &Path, options: &ImageOptions) -> Option<Claim> {
    let file = path.metadata().ok().filter(|_| options.lock && !options.is_incoming)?;
    let is_device = file.file_type().is_block_device();
    Some(if is_device {
        Claim::Image(file.rdev(), 0)
    } else {
        Claim::Image(file.dev(), file.ino())
    })
}

/// What is allowed, but seldom meant, each with the name of its device.
pub fn warnings(devices: &[Device]) -> impl Iterator<Item = (&str, String)> {
    let ports = devices.iter().filter_map(|device| match &device.spec {
        Spec::Blk(_) => None,
        Spec::Net(net) => Some(&net.port),
        Spec::Uplink(uplink) => Some(&uplink.port),
    });
    devices.iter().filter_map(move |device| {
        let Spec::Net(net) = &device.spec else { return None };
        let switch = &net.port.switch;
        let is_shared = ports.clone().filter(|port| port.switch == *switch).count() > 1;
        let warning =
            format!("shares the switch {switch} and has no mac=, so it can pose as other stations");
        (net.port.mac.is_none() && is_shared).then_some((device.name(), warning))
    })
}
