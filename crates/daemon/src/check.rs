//! `gangway check`: finds what would keep a device from starting, and changes nothing.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, bail};
use gangway_blk_backend::LockHolder;
use gangway_net_backend::{Link, Location, Sighting};
use rustix::fs::{Access, AtFlags, CWD, accessat};

use crate::client::Daemon;
use crate::config::{
    self, Claims, Device, Flags, Kind, Mode, Origin, Spec, UplinkKind, UplinkSpec, Whereabouts,
};
use crate::forwarding::Forwarding;
use crate::host::Plan;
use crate::inspect::{open_unlocked, silence, survey};
use crate::socket::{self, Occupant};

/// For a file system to answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// A file system keeps some blocks to itself, so it is full before none is left.
const LEAST_ROOM: u64 = 1 << 20;

/// What was found of a device that nothing of its own keeps from starting.
#[derive(Default)]
struct Findings {
    warnings: Vec<String>,
    /// A process is listening on its socket.
    is_listening: bool,
    locked_by: Option<LockHolder>,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let plan = Plan::new(flags.load()?)?;
    let (settings, devices) = (plan.settings(), plan.devices().collect::<Vec<_>>());
    settings.poll_cpus()?;
    settings.control_group()?;
    let running = Daemon::of(settings).running_devices().unwrap_or_default();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let forwarding = Forwarding::new(settings);
    let look = move |device: &Device| {
        (
            Whereabouts::look_up(device),
            forwarding.refuse_if_moved(device).and_then(|()| examine(device)),
        )
    };
    let answers = runtime.block_on(survey(devices.iter().copied(), PATIENCE, look));
    let served = runtime.block_on(survey(&running, PATIENCE, Whereabouts::look_up));
    let served: HashSet<_> = served.into_iter().filter_map(|it| it?.image).collect();

    let answer = |(device, answer): (&&Device, Option<_>)| {
        answer
            .unwrap_or_else(|| (Whereabouts::default(), Err(device.blame("path", silence(device)))))
    };
    let (places, findings): (Vec<_>, Vec<_>) = devices.iter().zip(answers).map(answer).unzip();
    Claims::new(settings).check(devices.iter().copied().zip(&places))?;
    // With no word from the daemon, a socket that is listened on is the sign that it runs.
    let seems_to_run = findings.iter().flatten().any(|it| it.is_listening);

    let mut warnings = config::warnings(devices.iter().copied());
    for ((device, place), findings) in devices.iter().zip(&places).zip(findings) {
        let name = device.name();
        let findings = findings.map_err(|error| name_if_unplaced(device, error))?;
        if let Some((holder, (path, options))) = findings.locked_by.zip(device.image()) {
            let connects = device.endpoint().is_some_and(|it| it.mode == Mode::Client);
            let is_daemons = place.image.is_some_and(|image| served.contains(&image))
                || findings.is_listening && running.is_empty()
                || holder == LockHolder::Gangway
                    && running.is_empty()
                    && (seems_to_run || connects);
            let lock = format!("the image {} is in use, and locked by", path.display());
            warnings.push(match (is_daemons, options.is_incoming) {
                (true, _) => (name, format!("{lock} the running daemon")),
                (false, true) => (name, format!("{lock} another process until its guest comes")),
                (false, false) => {
                    let error = device.blame("path", format!("{lock} another device or program"));
                    return Err(name_if_unplaced(device, error));
                }
            });
        }
        warnings.extend(findings.warnings.into_iter().map(|warning| (name, warning)));
    }
    for (name, warning) in warnings {
        eprintln!("gangway: warning: {name}: {warning}");
    }
    Ok(())
}

/// A device that was added live has no file and line to go by.
fn name_if_unplaced(device: &Device, error: anyhow::Error) -> anyhow::Error {
    match device.origin {
        Origin::Live => error.context(format!("{}, which was added live", device.name())),
        Origin::Flag | Origin::File => error,
    }
}

/// It may block.
fn examine(device: &Device) -> anyhow::Result<Findings> {
    let mut findings = Findings::default();
    device.access()?;
    examine_image(device, &mut findings)?;
    if let Some(endpoint) = device.endpoint().filter(|endpoint| endpoint.mode == Mode::Server) {
        let path = &endpoint.socket;
        let occupant = (path.with_file_name(".").metadata().context("its directory is missing"))
            .and_then(|_| socket::occupant(path));
        findings.is_listening = match occupant {
            Ok(occupant) => occupant == Occupant::Live,
            // It is not ours to connect to, so it says nothing of the daemon's chances.
            Err(error) if error.downcast_ref() == Some(&rustix::io::Errno::ACCESS) => false,
            Err(error) => {
                bail!(
                    device
                        .blame("socket", format!("cannot listen on {}: {error:#}", path.display()))
                )
            }
        };
    }
    examine_interface(device, &mut findings)?;
    Ok(findings)
}

fn examine_interface(device: &Device, findings: &mut Findings) -> anyhow::Result<()> {
    let Some((name, kind)) = device.interface() else { return Ok(()) };
    let look =
        |at: &Location| Sighting::at(at).map_err(|error| format!("cannot look at {at}: {error}"));
    let is_wire = device.kind == Kind::Net;
    // The daemon may have rights that this process lacks.
    let Ok(seen) = look(name).map_err(|warning| findings.warnings.push(warning)) else {
        return Ok(());
    };
    match (seen.link, kind) {
        (Link::Missing, _) if is_wire => {
            findings.warnings.push(format!("the interface {name} is missing"))
        }
        (Link::Missing, _) if kind == UplinkKind::Xdp || seen.namespace.is_none() => {
            bail!(device.blame(kind.key(), format!("there is no interface {name}")))
        }
        (Link::Down, _) | (Link::NoCarrier, UplinkKind::Xdp) => {
            findings.warnings.push(format!("the interface {name} is down"));
        }
        _ => {}
    }
    if let Spec::Uplink(UplinkSpec { bridge: Some(bridge), .. }) = &device.spec
        && look(&name.sibling(bridge)).is_ok_and(|seen| seen.link == Link::Missing)
    {
        bail!(device.blame("bridge", format!("there is no bridge {bridge}")));
    }
    Ok(())
}

fn examine_image(device: &Device, findings: &mut Findings) -> anyhow::Result<()> {
    let Some((image, (path, options))) = open_unlocked(device)?.zip(device.image()) else {
        return Ok(());
    };
    // One that was added live has passed this, and its guest may have written any header since.
    if let Some(complaint) = image.foreign_header().filter(|_| device.origin != Origin::Live) {
        bail!(device.blame("path", complaint));
    }
    if options.lock {
        let holder = image.lock_holder(options.read_only);
        findings.locked_by = holder.map_err(|error| device.blame("path", error))?;
    }
    if !options.read_only {
        // To open a block device for writing would set udev going.
        accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).map_err(|error| {
            device.blame("path", format!("cannot write the image {}: {error}", path.display()))
        })?;
        if image.holes_and_room().is_ok_and(|(holes, room)| room < holes.min(LEAST_ROOM)) {
            findings.warnings.push(format!("the store of {} is full", path.display()));
        }
    }
    Ok(())
}
