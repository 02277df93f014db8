//! `disk open`: starts a server, which opens the disk and stays behind.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, bail};
use clap::{ArgGroup, Args};
use gangway_sealed::{self as sealed, BLOCK_LEN, Disk, Error, Mode, Refusal};
use rustix::mm::MlockAllFlags;
use rustix::process::DumpableBehavior;

use super::key_file::{KeyFile, LOCAL_WARNING};
use super::name::{Name, RUN};
use super::patient::Patient;
use super::server::{READY, Server};
use super::stores;

const UBLK_CONTROL: &str = "/dev/ublk-control";

#[derive(Args)]
#[command(group(ArgGroup::new("mode").required(true)))]
pub struct Open {
    /// A block device, or a PCI address for the poll-mode driver
    pub device: String,
    name: Name,
    /// The key file that `format` wrote, which may be a pipe
    #[arg(long, value_name = "FILE", group = "mode")]
    key: Option<PathBuf>,
    /// A blank disk with a random key. Nothing on it outlives the boot
    #[arg(long, group = "mode")]
    scratch: bool,
    /// With --scratch, overwrite a device that holds data
    #[arg(long, conflicts_with = "key")]
    force: bool,
    #[arg(long, hide = true)]
    as_server: bool,
}

pub fn open(arguments: &Open) -> anyhow::Result<()> {
    if arguments.as_server {
        return serve(arguments);
    }
    let mut server = Command::new(std::env::current_exe()?);
    let mut server = server
        .args(std::env::args_os().skip(1))
        .arg("--as-server")
        .stdout(Stdio::piped())
        .spawn()?;
    if io::read_to_string(server.stdout.take().expect("it is piped"))? == READY {
        return Ok(());
    }
    match server.wait()? {
        // It has said why.
        status if status.code() == Some(1) => std::process::exit(1),
        status => bail!("its server ended with {status}"),
    }
}

fn serve(arguments: &Open) -> anyhow::Result<()> {
    let name = &arguments.name;
    load_ublk()?;
    stay_out_of_reclaim().context("serving a disk takes root")?;
    DirBuilder::new().recursive(true).mode(0o700).create(RUN)?;
    let listener = UnixListener::bind(name.socket()).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("the name {name} is taken; `gangway-guest disk close {name}` frees it")
        }
        _ => error.into(),
    })?;
    let outcome = open_disk(arguments).and_then(|(disk, mode)| {
        let size = disk.blocks() * BLOCK_LEN as u64;
        let facts = format!("  store: {}\n  mode: {mode}\n  size: {size}\n", arguments.device);
        Server::new(name.clone(), facts, listener, disk).run()
    });
    name.release();
    let (mut closer, outcome) = outcome?;
    Ok(closer.write_all(
        outcome.map_or_else(|error| error.to_string(), |()| "closed".into()).as_bytes(),
    )?)
}

fn load_ublk() -> anyhow::Result<()> {
    let is_loaded = || Path::new(UBLK_CONTROL).exists();
    if !is_loaded() && (Command::new("modprobe").arg("ublk_drv").output().is_err() || !is_loaded())
    {
        bail!(
            "{UBLK_CONTROL} is missing and `modprobe ublk_drv` failed: the kernel needs CONFIG_BLK_DEV_UBLK"
        );
    }
    Ok(())
}

/// Memory may come free only once this process has written it out, so it must never wait for that.
/// Threads that start later inherit all this.
fn stay_out_of_reclaim() -> io::Result<()> {
    rustix::process::configure_io_flusher_behavior(true)?;
    rustix::mm::mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE)?;
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    // A core dump would hold the key.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Also returns the name of its mode.
fn open_disk(Open { device, name, key, force, .. }: &Open) -> anyhow::Result<(Disk, &'static str)> {
    let Some(key) = key else {
        let (store, identity) = stores::open_for_new_disk(device, *force)?;
        return Ok((sealed::open(store, &identity, Mode::Scratch)?, "scratch"));
    };
    let file = KeyFile::read(key)?;
    let (mode, mode_name) = match file.witness()? {
        Some(client) => {
            (Mode::Witnessed(Box::new(Patient::new(client, name.clone()))), "witnessed")
        }
        None => (Mode::Local, "local"),
    };
    let is_local = matches!(mode, Mode::Local);
    let disk =
        sealed::open(stores::open(device)?, &file.identity(), mode).map_err(
            |error| match error {
                Error::RolledBack { .. } | Error::Witness(Refusal::Unknown) => {
                    anyhow!("{error}. If that is your own doing, see `gangway-guest disk restore`")
                }
                _ => error.into(),
            },
        )?;
    if is_local {
        eprintln!("note: {LOCAL_WARNING}");
    }
    Ok((disk, mode_name))
}
