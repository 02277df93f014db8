//! The hardware and the versions that a run's figures belong to.

use std::ffi::OsStr;
use std::fs;

use gangway_rig::{accelerator, command, usable_cpus};
use serde::Serialize;

use crate::Options;
use crate::bench::BINARY;

const UNKNOWN: &str = "unknown";

#[derive(Serialize)]
pub struct Setting {
    cpu: String,
    cpus: usize,
    kernel: String,
    /// The most that a case has.
    rounds: usize,
    versions: serde_json::Map<String, serde_json::Value>,
    guests: Option<String>,
}

impl Setting {
    pub fn of(options: &Options) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let mut versions = vec![
            ("gangway", version(BINARY, "--version")),
            ("QEMU", version("qemu-storage-daemon", "--version")),
            ("DPDK", version("pkg-config", "--modversion libdpdk")),
            ("vhost-user-backend", locked("vhost-user-backend").unwrap_or(UNKNOWN).into()),
            ("libblkio", locked("blkio").unwrap_or(UNKNOWN).into()),
        ];
        versions.extend(options.spdk.iter().map(|vhost| ("SPDK", version(vhost, "--version"))));
        versions.extend(options.cloud_hypervisor.iter().map(|directory| {
            ("vhost_user_block", version(directory.join("vhost_user_block"), "--version"))
        }));
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            cpu: model.map_or(UNKNOWN, |(_, model)| model).into(),
            cpus: usable_cpus().len(),
            kernel: read("/proc/sys/kernel/osrelease").split(['-', '\n']).take(1).collect(),
            rounds: *options.rounds().end(),
            versions: versions.into_iter().map(|(name, it)| (name.into(), it.into())).collect(),
            guests: options.guests.then(|| {
                let kind = if accelerator() == "kvm" { "under KVM" } else { "EMULATED (TCG)" };
                format!("{kind} {}", options.confidential).trim().into()
            }),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let Self { cpu, cpus, kernel, rounds, versions, guests } = self;
        let versions =
            versions.iter().map(|(name, it)| format!("{name} {}", it.as_str().unwrap_or(UNKNOWN)));
        let mut lines = vec![
            format!(
                "Medians of up to {rounds} rounds, with their confidence intervals. {cpu}, {cpus} CPUs, Linux {kernel}"
            ),
            versions.collect::<Vec<_>>().join(", "),
        ];
        lines.extend(guests.iter().map(|kind| format!("Guests are {kind}")));
        lines
    }
}

/// The first word of the output that looks like a version.
fn version(program: impl AsRef<OsStr>, arguments: &str) -> String {
    let output = command(program, arguments).output().map(|it| it.stdout).unwrap_or_default();
    let text = String::from_utf8_lossy(&output);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    words
        .find(|word| word.starts_with(|first: char| first.is_ascii_digit()))
        .unwrap_or(UNKNOWN)
        .into()
}

fn locked(package: &str) -> Option<&'static str> {
    let (_, rest) =
        include_str!("../../Cargo.lock").split_once(&format!("name = \"{package}\"\n"))?;
    rest.split('"').nth(1)
}
