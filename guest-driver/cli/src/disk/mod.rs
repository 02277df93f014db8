//! `gangway-guest disk`

mod closed;
mod key_file;
mod launch;
mod log;
mod name;
mod opened;
mod patient;
mod queue;
mod server;
mod stores;

use std::path::PathBuf;

use anyhow::Context;
use clap::Subcommand;
use gangway_witness::Address;
use name::Name;

#[derive(Subcommand)]
pub enum Command {
    /// Make a blank sealed disk, and its key file
    Format {
        /// A block device, or a PCI address for the poll-mode driver
        device: String,
        /// The key file to write, which may be a pipe
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        /// What `gangway-witness init` printed
        #[arg(long, value_name = "ADDRESS")]
        witness: Option<Address>,
        /// Overwrite a key file, and a device that holds data
        #[arg(long)]
        force: bool,
    },
    /// Serve a sealed disk as /dev/gangway/NAME, and return once that works
    Open(launch::Open),
    /// Flush a disk that nothing uses, and stop serving it
    Close { name: Name },
    /// Show the open disks, or one of them, or with --key a device that is not open
    Status {
        #[arg(value_name = "NAME|DEVICE")]
        disk: Option<String>,
        #[arg(long, value_name = "FILE", requires = "disk")]
        key: Option<PathBuf>,
    },
    /// Read and check every block of an open disk, or with --key of a device that is not open
    Verify {
        #[arg(value_name = "NAME|DEVICE")]
        disk: String,
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
    /// Have the witness accept a device as it is now, after restoring a backup or losing the witness
    Restore {
        device: String,
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        /// The device's sequence number, which this command shows if it is left out
        #[arg(long, value_name = "NUMBER")]
        accept: Option<u64>,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let name = |text: &str| text.parse::<Name>().context("a device takes --key");
    match command {
        Command::Format { device, key, witness, force } => {
            closed::format(&device, &key, witness, force).context(device)
        }
        Command::Open(arguments) => launch::open(&arguments).context(arguments.device),
        Command::Close { name } => opened::close(&name).context(name),
        Command::Status { disk: None, .. } => Name::all()?.iter().try_for_each(opened::status),
        Command::Status { disk: Some(disk), key: None } => {
            opened::status(&name(&disk)?).context(disk)
        }
        Command::Status { disk: Some(disk), key: Some(key) } => {
            closed::status(&disk, &key).context(disk)
        }
        Command::Verify { disk, key: None } => opened::verify(&name(&disk)?).context(disk),
        Command::Verify { disk, key: Some(key) } => closed::verify(&disk, &key).context(disk),
        Command::Restore { device, key, accept } => {
            closed::restore(&device, &key, accept).context(device)
        }
    }
}
