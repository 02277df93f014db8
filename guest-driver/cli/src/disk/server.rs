//! The process that stays behind to serve an open disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, anyhow, bail};
use clap::{ArgGroup, Args};
use gangway_sealed::{self as sealed, BLOCK_LEN, Disk, Error, Mode, Refusal};
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkFlags, sys};
use rustix::mm::MlockAllFlags;
use rustix::process::DumpableBehavior;

use super::key_file::{KeyFile, LOCAL_WARNING};
use super::log::log;
use super::name::{DEVICES, Name, RUN};
use super::patient::Patient;
use super::queue::{self, Health, Queue, lock};
use super::stores;

const UBLK_CONTROL: &str = "/dev/ublk-control";
const READY: &str = "ready\n";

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
        let health = Mutex::new(Health { sequence: disk.sequence(), ..Health::default() });
        Server { name: name.clone(), facts, listener, disk: disk.into(), health }.run()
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

struct Server {
    name: Name,
    /// The lines of its status that never change.
    facts: String,
    listener: UnixListener,
    disk: Mutex<Disk>,
    health: Mutex<Health>,
}

impl Server {
    /// Returns whoever has asked to close the disk, and how its last flush went.
    fn run(self) -> anyhow::Result<(UnixStream, sealed::Result<()>)> {
        let ublk = UblkCtrlBuilder::default()
            .name("gangway")
            .nr_queues(1_u16)
            .depth(queue::DEPTH)
            .io_buf_bytes(queue::MAX_REQUEST_LEN as u32)
            .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
            .build()
            .context("cannot make a ublk device")?;
        let number = ublk.dev_info().dev_id;
        fs::write(self.name.number(), number.to_string())?;
        // For the udev rule, by which systemd learns of the name.
        let properties = Path::new(RUN).join(format!("ublkb{number}"));
        fs::write(&properties, format!("GANGWAY_NAME={}\n", self.name))?;

        let (server, (sender, closer)) = (Arc::new(self), mpsc::channel());
        let (for_queue, for_control, blocks) =
            (server.clone(), server.clone(), lock(&server.disk).blocks());
        let outcome = ublk.run_target(
            |device| {
                describe(device, blocks);
                Ok(())
            },
            move |_, device| for_queue.serve_queue(device),
            move |ublk| {
                _ = sender.send(
                    for_control.announce(ublk).and_then(|()| for_control.wait_for_close(ublk)),
                );
                _ = ublk.kill_dev();
            },
        );
        fs::remove_file(properties)?;
        outcome.context("cannot start the ublk device")?;
        let mut disk = lock(&server.disk);
        let mark = disk.mark();
        let flushed = std::iter::repeat_with(|| disk.flush(mark))
            .find(|it| !it.as_ref().is_err_and(Error::is_wait));
        Ok((closer.recv()??, flushed.expect("the attempts have no end")))
    }

    fn serve_queue(&self, device: &UblkDev) {
        if let Err(error) = Queue::serve(device, &self.name, &mut lock(&self.disk), &self.health) {
            log(&self.name, format!("ublk failed: {error:?}"));
            std::process::exit(1);
        }
    }

    /// Makes the device's name, and lets go of whoever has started this process.
    fn announce(&self, ublk: &UblkCtrl) -> io::Result<()> {
        fs::create_dir_all(DEVICES)?;
        // udev may have been faster.
        match symlink(ublk.get_bdev_path(), self.name.device()) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => (),
        }
        rustix::process::setsid()?;
        std::env::set_current_dir("/")?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/kmsg")?)?;
        io::stdout().write_all(READY.as_bytes())?;
        rustix::stdio::dup2_stdin(&null)?;
        Ok(rustix::stdio::dup2_stdout(&null)?)
    }

    fn wait_for_close(&self, ublk: &UblkCtrl) -> io::Result<UnixStream> {
        loop {
            let (mut client, mut request) = (self.listener.accept()?.0, String::new());
            _ = BufReader::new(&client).read_line(&mut request);
            let is_in_use = || {
                let claim = File::options()
                    .read(true)
                    .custom_flags(libc::O_EXCL)
                    .open(ublk.get_bdev_path());
                claim.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
            };
            let answer = match request.trim() {
                "close" if is_in_use() => "it is in use: unmount it first".into(),
                "close" => return Ok(client),
                _ => self.status(),
            };
            _ = client.write_all(answer.as_bytes());
        }
    }

    fn status(&self) -> String {
        let Health { sequence, failed_checks, is_waiting, stopped } = lock(&self.health).clone();
        let state = match stopped {
            Some(cause) => format!("stopped, because {cause}"),
            None if is_waiting => "waiting for the witness".into(),
            None => "serving".into(),
        };
        format!(
            "{}  sequence number: {sequence}\n  failed checks: {failed_checks}\n  state: {state}\n",
            self.facts
        )
    }
}

fn describe(device: &mut UblkDev, blocks: u64) {
    const MAX_DISCARD_SECTORS: u32 = 1 << 22;
    // That includes a volatile cache. The kernel makes a write with FUA into a write and a flush.
    device.set_default_params(blocks * BLOCK_LEN as u64);
    let parameters = &mut device.tgt.params;
    parameters.basic.logical_bs_shift = BLOCK_LEN.ilog2() as u8;
    parameters.types |= sys::UBLK_PARAM_TYPE_DISCARD;
    parameters.discard = sys::ublk_param_discard {
        discard_granularity: BLOCK_LEN as u32,
        max_discard_sectors: MAX_DISCARD_SECTORS,
        max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
        max_discard_segments: 1,
        ..Default::default()
    };
}
