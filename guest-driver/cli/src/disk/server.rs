//! An open disk's ublk device, from its start until it is closed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};

use anyhow::Context;
use gangway_sealed::{self as sealed, BLOCK_LEN, Disk, Error};
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkFlags, sys};

use super::log::log;
use super::name::{DEVICES, Name, RUN};
use super::queue::{self, Health, Queue, lock};

/// All that a server prints, once its device works.
pub const READY: &str = "ready\n";

pub struct Server {
    name: Name,
    /// The lines of its status that never change.
    facts: String,
    listener: UnixListener,
    disk: Mutex<Disk>,
    health: Mutex<Health>,
}

impl Server {
    pub fn new(name: Name, facts: String, listener: UnixListener, disk: Disk) -> Self {
        let health = Mutex::new(Health { sequence: disk.sequence(), ..Health::default() });
        Self { name, facts, listener, disk: disk.into(), health }
    }

    /// Returns whoever has asked to close the disk, and how its last flush went.
    pub fn run(self) -> anyhow::Result<(UnixStream, sealed::Result<()>)> {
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
        let flushed = std::iter::repeat_with(|| disk.close())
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
