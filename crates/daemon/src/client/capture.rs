//! `gangway capture`: a port's frames as a pcap file.

use std::fs::File;
use std::io::{self, BufRead, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::Daemon;
use crate::control::Request;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    daemon: Daemon,
    /// The name of a guest's port or of an uplink
    port: String,
    /// Write to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many frames
    #[arg(short, long)]
    count: Option<u64>,
    /// Keep only this many bytes of each frame
    #[arg(short, long, value_name = "BYTES")]
    snap_len: Option<u32>,
}

pub fn run(Flags { daemon, port, write, count, snap_len }: Flags) -> anyhow::Result<()> {
    let write = write.filter(|path| path.as_os_str() != "-");
    ensure!(
        write.is_some() || !io::stdout().is_terminal(),
        "give --write FILE, or pipe this into `tcpdump -r -`"
    );
    let (_, mut frames) = daemon.open(&Request::Capture { name: port, count, snap_len })?;
    frames.get_ref().set_read_timeout(None)?;
    // With no buffer, so that a reader sees each frame at once, and an interrupt loses none.
    let mut output = match &write {
        Some(path) => File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    while let bytes @ [_, ..] = frames.fill_buf()? {
        let len = bytes.len();
        match output.write_all(bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            outcome => outcome?,
        }
        frames.consume(len);
    }
    Ok(())
}
