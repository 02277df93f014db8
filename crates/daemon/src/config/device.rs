//! One device or uplink, as it was asked for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use gangway_blk_backend::{ImageError, ImageOptions};
use gangway_net_backend::{Attachment, Location, PortOptions};
use nix::unistd::{User, geteuid};
use serde::{Deserialize, Serialize};

use super::fields::{Fields, Mistake, unknown_key};
use super::keys::{Changes, Keys, parse_keys};
use super::share::Share;
use super::values::{group, user};
use super::{BlkSpec, EndpointSpec, NetSpec, StoreSpec, UplinkKind, UplinkSpec};
use crate::socket::Access;

/// The keys that can change under a running guest.
const LIVE_KEYS: [&str; 22] = [
    "vm",
    "link",
    "mac",
    "vlan",
    "switch",
    "tenant",
    "weight",
    "ip",
    "isolated",
    "link-local",
    "interrupt-delay",
    "resumes",
    "iops",
    "bandwidth",
    "tx-rate",
    "tx-pps",
    "rx-rate",
    "rx-pps",
    "coalesce",
    "coalesce-segments",
    "coalesce-hold",
    "coalesce-max-hold",
];

/// They record a move, and change nothing by themselves.
const MOVE_KEYS: [&str; 2] = ["moving-to", "moved-from"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Blk,
    Net,
    Uplink,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Flag,
    File,
    /// Added over the control socket.
    Live,
}

#[derive(Clone)]
pub enum Spec {
    Blk(BlkSpec),
    Net(NetSpec),
    Uplink(UplinkSpec),
}

/// Where a table is in its file.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) file: PathBuf,
    pub(super) line: usize,
    pub(super) lines_of_keys: BTreeMap<String, usize>,
}

impl Place {
    pub(super) fn blame(&self, key: Option<&str>, cause: impl Display) -> anyhow::Error {
        let line = key.and_then(|key| self.lines_of_keys.get(key)).unwrap_or(&self.line);
        anyhow!("{}:{line}: {cause}", self.file.display())
    }
}

#[derive(Clone)]
pub struct Device {
    pub kind: Kind,
    pub origin: Origin,
    pub keys: Keys,
    pub spec: Spec,
    pub share: Share,
    pub(super) place: Option<Place>,
}

impl Device {
    pub fn new(kind: Kind, origin: Origin, keys: Keys) -> Result<Self, Mistake> {
        let (share, spec) = Fields::read(keys.clone(), |fields| take(kind, fields))?;
        Ok(Self { kind, origin, keys, spec, share, place: None })
    }

    pub(super) fn parser(kind: Kind) -> impl Fn(&str) -> anyhow::Result<Self> + Clone {
        move |spec| {
            let device =
                Self::new(kind, Origin::Flag, parse_keys(spec).map_err(anyhow::Error::msg)?)?;
            device.access().map(|_| device)
        }
    }

    pub fn name(&self) -> &str {
        match &self.spec {
            Spec::Blk(BlkSpec { endpoint, .. }) | Spec::Net(NetSpec { endpoint, .. }) => {
                &endpoint.name
            }
            Spec::Uplink(uplink) => &uplink.name,
        }
    }

    pub fn tenant(&self) -> &str {
        self.share.tenant.as_deref().unwrap_or(self.name())
    }

    /// Takes over all that `other` was asked to be, but not where that was written.
    pub fn adopt_keys(&mut self, other: &Self) {
        (self.keys, self.spec, self.share) =
            (other.keys.clone(), other.spec.clone(), other.share.clone());
    }

    pub fn endpoint(&self) -> Option<&EndpointSpec> {
        match &self.spec {
            Spec::Blk(BlkSpec { endpoint, .. }) | Spec::Net(NetSpec { endpoint, .. }) => {
                Some(endpoint)
            }
            Spec::Uplink(_) => None,
        }
    }

    pub fn port(&self) -> Option<&PortOptions> {
        match &self.spec {
            Spec::Net(NetSpec { port, .. }) | Spec::Uplink(UplinkSpec { port, .. }) => Some(port),
            Spec::Blk(_) => None,
        }
    }

    /// The host's interface that it uses, and as what.
    pub fn interface(&self) -> Option<(&Location, UplinkKind)> {
        match (&self.spec, &self.port()?.attachment) {
            (Spec::Uplink(uplink), _) => Some((&uplink.interface, uplink.kind)),
            (_, Attachment::Wire(tap)) => Some((tap, UplinkKind::Tap)),
            (_, Attachment::Switch(_)) => None,
        }
    }

    pub fn image(&self) -> Option<(&Path, &ImageOptions)> {
        match &self.spec {
            Spec::Blk(BlkSpec { store: StoreSpec::Image { path, options }, .. }) => {
                Some((path, options))
            }
            _ => None,
        }
    }

    /// Who may connect to its socket. It looks names up, which may block.
    pub fn access(&self) -> anyhow::Result<Access> {
        let Some(endpoint) = self.endpoint() else { return Ok(Access::default()) };
        let look_up = |key, name: &Option<String>, id: fn(&str) -> Result<u32, &'static str>| {
            let blame = |name, cause| self.blame(key, format_args!("{key}={name}: {cause}"));
            name.as_ref()
                .map(|name| id(name).map_err(|cause| blame(name.clone(), cause)))
                .transpose()
        };
        Ok(Access {
            owner: look_up("socket-owner", &endpoint.owner, user)?,
            group: look_up("socket-group", &endpoint.group, group)?,
            permissions: endpoint.permissions,
        })
    }

    /// An error that gives the file and line of `key`, if there are any.
    pub fn blame(&self, key: &str, cause: impl Display) -> anyhow::Error {
        match &self.place {
            Some(place) => place.blame(Some(key), cause),
            None => anyhow!("{cause}"),
        }
    }

    /// It may look a name up, and so block.
    pub fn blame_image(&self, error: &ImageError) -> anyhow::Error {
        if !error.is_forbidden() {
            return self.blame("path", error);
        }
        let user = User::from_uid(geteuid()).ok().flatten();
        let user = user.map_or_else(|| geteuid().to_string(), |user| user.name);
        let advice = "chown the image to that user, who must also be let into its directory";
        self.blame("path", format_args!("{error}; gangway runs as {user}, so {advice}"))
    }

    pub fn with_changes(&self, changes: Changes) -> anyhow::Result<Self> {
        let mut keys = self.keys.clone();
        let known = Fields::read(keys.clone(), |fields| {
            take(self.kind, fields).map(|_| fields.known().to_vec())
        })?;
        let live: Vec<&str> = LIVE_KEYS.into_iter().filter(|key| known.contains(key)).collect();
        for (key, value) in changes {
            ensure!(known.contains(&key.as_str()), unknown_key(&key, &live));
            ensure!(
                live.contains(&key.as_str()),
                "{key} cannot change live; these can: {}",
                live.join(", ")
            );
            match value {
                Some(value) => keys.insert(key, value),
                None => keys.remove(&key),
            };
        }
        Ok(Self::new(self.kind, self.origin, keys)?)
    }

    /// The same device, with keys that the daemon itself has changed, and that are sure to be valid.
    pub fn with_keys(&self, keys: Keys) -> Self {
        let place = self.place.clone();
        Self::new(self.kind, self.origin, keys)
            .map_or_else(|_| self.clone(), |it| Self { place, ..it })
    }

    /// Whether this can turn into `other` under a running guest.
    pub fn can_become(&self, other: &Self) -> bool {
        let is_fixed = |(key, _): &(&String, _)| {
            !LIVE_KEYS.contains(&key.as_str()) && !MOVE_KEYS.contains(&key.as_str())
        };
        self.kind == other.kind
            && self.keys.iter().filter(is_fixed).eq(other.keys.iter().filter(is_fixed))
    }
}

fn take(kind: Kind, fields: &mut Fields) -> Result<(Share, Spec), String> {
    // Only `plug` and `unplug` go by it.
    fields.take::<String>("vm")?;
    let share = Share::take(fields)?;
    let spec = match kind {
        Kind::Blk => Spec::Blk(BlkSpec::take(fields)?),
        Kind::Net => Spec::Net(NetSpec::take(fields)?),
        Kind::Uplink => Spec::Uplink(UplinkSpec::take(fields)?),
    };
    Ok((share, spec))
}
