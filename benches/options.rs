//! The command line.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::image::Store;

/// Runs gangway beside its peers. With no argument, that takes a quarter of an hour and boots no guest.
#[derive(clap::Parser)]
#[command(bin_name = "cargo bench --")]
pub struct Options {
    /// Run all cases whose names contain this
    #[arg(default_value = "", hide_default_value = true)]
    pub filter: String,
    /// Run every case that boots no guest
    #[arg(long)]
    pub all: bool,
    /// Run the cases that boot guests, which `make bench-guests` builds. For `stock:`, `make bench-stock` will do
    #[arg(long)]
    pub guests: bool,
    /// Print the names of the chosen cases, and run none
    #[arg(long)]
    pub list: bool,
    /// How often each contender is measured [default: as often as fits 20 s, or 30 s with guests, from 5 to 21 times]
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
    /// Where the JSON and the charts go
    #[arg(long, value_name = "DIRECTORY", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/../bench"))]
    pub output: PathBuf,
    /// The absolute path of SPDK's `vhost` program
    #[arg(long, value_name = "PROGRAM", value_parser = existing)]
    pub spdk: Option<PathBuf>,
    /// The absolute path of the directory with cloud-hypervisor's `vhost_user_block` and `vhost_user_net`
    #[arg(long, value_name = "DIRECTORY", value_parser = existing)]
    pub cloud_hypervisor: Option<PathBuf>,
    /// The absolute path of another build of gangway, to join each comparison
    #[arg(long, value_name = "PROGRAM", value_parser = existing, conflicts_with = "guests")]
    pub other_build: Option<PathBuf>,
    /// Further arguments for QEMU, which make all guests but the ordinary one SEV-SNP or TDX guests [default: $CONFIDENTIAL]
    #[arg(
        long,
        value_name = "ARGUMENTS",
        default_value_t = gangway_rig::confidential().unwrap_or_default(),
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    pub confidential: String,
    /// The benchmarks start themselves as the stock peer.
    #[arg(long, hide = true)]
    pub serve_stock: Option<Store>,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    pub fn rounds(&self) -> RangeInclusive<usize> {
        self.rounds.map_or(5..=21, |count| count.get()..=count.get())
    }

    /// A case that has had its fewest rounds begins no more after this long.
    pub fn budget(&self) -> Duration {
        Duration::from_secs(if self.guests { 30 } else { 20 })
    }
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(path)
}
