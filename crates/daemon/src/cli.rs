//! The command line.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::config::{Config, size};

/// Serves vhost-user net and blk devices to confidential VMs.
#[derive(Parser)]
#[command(name = "gangway", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the daemon
    #[command(after_help = SPEC_HELP)]
    Serve(Config),
    /// Print a running daemon's counters
    Stats {
        /// The daemon's control socket
        #[arg(long, value_name = "SOCKET")]
        control: PathBuf,
        /// Print JSON, with every counter
        #[arg(long)]
        json: bool,
    },
    /// Check what `serve` would be given, and change nothing
    #[command(after_help = SPEC_HELP)]
    Check(Config),
    /// Grow a disk of a running daemon, and tell its guest
    Resize {
        /// The daemon's control socket
        #[arg(long, value_name = "SOCKET")]
        control: PathBuf,
        /// The disk's name
        name: String,
        /// The new size, like 40G [default: the size that its file or device has by now]
        #[arg(value_parser = size)]
        size: Option<u64>,
    },
}

const SPEC_HELP: &str = "\
Specs (write a comma in a value as two):
  --blk     socket=S,path=FILE_OR_DEVICE[,direct=on|off][,lock=on|off][,format=raw]
            or socket=S,null=SIZE
            [,DEVICE KEYS][,queues=N][,readonly=on|off][,serial=TEXT]
            [,block-size=SIZE][,discard=on|off][,iops=N][,bandwidth=SIZE]
            [,seg-max=N][,size-max=SIZE]
  --net     socket=S[,DEVICE KEYS][,queues=PAIRS][,mac=MAC][,PORT KEYS]
            [,coalesce=on|off][,coalesce-segments=N][,coalesce-hold=TIME][,coalesce-max-hold=TIME]
  --uplink  tap=IFNAME or xdp=IFNAME [,name=N][,PORT KEYS]
  DEVICE KEYS
            [,name=N][,mode=server|client][,incoming=on|off]
            [,socket-owner=USER][,socket-group=GROUP][,socket-mode=OCTAL]
  PORT KEYS [,switch=NAME][,vlan=ID][,max-macs=N][,mac-age=TIME]
            [,tx-rate=RATE][,rx-rate=RATE][,tx-pps=N][,rx-pps=N]";

/// Returns a mistake as one line. Exits after printing help or the version.
pub fn parse() -> Result<Command, String> {
    let error = match Cli::try_parse() {
        Ok(cli) => return Ok(cli.command),
        Err(error) => error,
    };
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let useful =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    let lines: Vec<String> =
        useful.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    Err(lines.join("; "))
}
