//! The command line.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser, Subcommand};

use crate::client::devices::NewSize;
use crate::client::{Question, args, capture, copies, top, vm};
use crate::config::{Flags, Keys, Kind, NO_SPACES, parse_keys};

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
    Serve(Flags),
    /// Check what `serve` would be given, and change nothing
    #[command(after_help = SPEC_HELP)]
    Check(Flags),
    /// Check what this host offers `serve`, and say how to improve it
    Doctor(Flags),
    /// List the devices, and why any cannot work
    List {
        #[command(flatten)]
        question: Question,
        /// Only this device
        name: Option<String>,
    },
    /// Add a device, which then survives restarts
    #[command(after_help = add_help())]
    Add {
        #[command(flatten)]
        question: Question,
        kind: Kind,
        /// Its keys, as for the flags of `serve`
        #[arg(value_parser = parse_keys)]
        spec: Keys,
    },
    /// Remove a device
    Remove {
        #[command(flatten)]
        question: Question,
        /// The device's name
        name: String,
        /// Even if a VMM is using it
        #[arg(long)]
        force: bool,
        /// Also delete an uplink's TAP
        #[arg(long)]
        delete_tap: bool,
    },
    /// Add all devices of a VM from a file, or none
    Plug(vm::PlugFlags),
    /// Remove all devices of a VM that has ended
    Unplug(vm::Vm),
    /// Change a device's share, limits, link, addresses or coalescing under its guest
    Set {
        #[command(flatten)]
        question: Question,
        /// The device's name
        name: String,
        /// Like iops=20K, tx-rate=1Gbit or coalesce=off
        #[arg(value_name = "KEY=VALUE", value_parser = parse_keys, required_unless_present = "unset")]
        keys: Vec<Keys>,
        /// Give a key its default again
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Grow a disk, and tell its guest
    Resize {
        #[command(flatten)]
        question: Question,
        /// The disk's name
        name: String,
        /// The new size, like 40G, or what to add, like +10G [default: the size that its file or device has by now]
        size: Option<NewSize>,
    },
    #[command(flatten)]
    Copy(copies::Command),
    /// Read the configuration file again, like SIGHUP, and print what has changed
    Reload(Question),
    /// Print what a VMM must be given to use some devices
    Args(args::Flags),
    /// Print the counters
    Stats {
        #[command(flatten)]
        question: Question,
        /// Only this device
        name: Option<String>,
    },
    /// Watch rates, latency and the pollers' load
    Top(top::Flags),
    /// Write a port's frames as pcap, for tcpdump or Wireshark
    Capture(capture::Flags),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Man,
}

const SPEC_HELP: &str = "\
Specs (write a comma in a value as two):
  --blk     socket=S,path=FILE_OR_DEVICE[,direct=on|off][,lock=on|off]
            [,format=raw|qcow2][,backing=FILE_OR_DIRECTORY]...
            or socket=S,null=SIZE
            [,DEVICE KEYS][,queues=N][,readonly=on|off][,serial=TEXT]
            [,block-size=SIZE][,discard=on|off][,iops=N][,bandwidth=SIZE]
            [,seg-max=N][,size-max=SIZE][,on-full=wait|fail][,resumes=ID]
  --net     socket=S[,DEVICE KEYS][,queues=PAIRS][,guest-offloads=on|off][,PORT KEYS]
            [,mac=MAC]...[,ip=ADDRESS_OR_PREFIX]...[,link-local=on|off][,tap=IFNAME[,netns=PATH]]
            [,coalesce=on|off][,coalesce-segments=N][,coalesce-hold=TIME][,coalesce-max-hold=TIME]
  --uplink  tap=IFNAME[,bridge=NAME] or xdp=IFNAME
            [,netns=PATH][,name=N][,vm=NAME][,tenant=NAME][,weight=N][,PORT KEYS]
  DEVICE KEYS
            [,name=N][,mode=server|client][,incoming=on|off][,interrupt-delay=TIME][,vm=NAME]
            [,socket-owner=USER][,socket-group=GROUP][,socket-mode=OCTAL][,tenant=NAME][,weight=N]
  PORT KEYS [,switch=NAME][,vlan=ID][,max-macs=N][,mac-age=TIME][,isolated=on|off][,link=up|down]
            [,tx-rate=RATE][,rx-rate=RATE][,tx-pps=N][,rx-pps=N]";

fn add_help() -> String {
    let example = "Example:\n  gangway add blk socket=/run/gangway/db.sock,path=/dev/vg0/db";
    let specs = ["blk", "net", "uplink"].iter().fold(SPEC_HELP.to_owned(), |text, kind| {
        text.replace(&format!("--{kind}"), &format!("{kind}  "))
    });
    format!("{example}\n\n{specs}")
}

pub fn definition() -> clap::Command {
    Cli::command()
}

/// Returns a mistake as one line. Exits after printing help or the version.
pub fn parse(arguments: impl Iterator<Item = OsString>) -> Result<Command, String> {
    let error = match Cli::try_parse_from(arguments) {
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
    let mut lines: Vec<String> =
        useful.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let stray = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    if error.kind() == ErrorKind::UnknownArgument && stray.contains('=') && !stray.starts_with('-')
    {
        lines.push(NO_SPACES.into());
    }
    Err(lines.join("; "))
}
