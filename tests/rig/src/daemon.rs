//! A running `gangway serve`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::{Process, command, run, wait_until};

pub struct Daemon {
    pub process: Process,
    binary: PathBuf,
    directory: PathBuf,
    arguments: String,
}

impl Daemon {
    /// Starts the daemon in `directory`, which relative paths in `arguments` refer to.
    pub fn start(binary: &Path, directory: &Path, arguments: &str) -> Self {
        Self::start_with(Command::new(binary), binary, directory, arguments)
    }

    /// Like `start`, with every thread confined to one CPU.
    pub fn start_on(cpu: usize, binary: &Path, directory: &Path, arguments: &str) -> Self {
        let mut taskset = command("taskset", &format!("--cpu-list {cpu}"));
        taskset.arg(binary);
        Self::start_with(taskset, binary, directory, arguments)
    }

    /// `launcher` ends with the binary.
    pub fn start_with(
        mut launcher: Command,
        binary: &Path,
        directory: &Path,
        arguments: &str,
    ) -> Self {
        launcher.args(["serve", "--control", "control.sock"]).args(arguments.split_whitespace());
        // For whoever knows only the directory. It is there already after a restart.
        let _ = std::os::unix::fs::symlink(binary, directory.join("gangway"));
        let mut process = Process::spawn(launcher, directory, "gangway");
        process.wait_until_ready(|process| process.log().contains("ready;"));
        Self {
            process,
            binary: binary.to_owned(),
            directory: directory.to_owned(),
            arguments: arguments.to_owned(),
        }
    }

    /// Starts the daemon again, with an empty log, once it has ended.
    pub fn start_again(&mut self) {
        assert!(self.process.has_exited());
        *self = self.successor();
    }

    /// Starts another with the same arguments, whatever is left of this one.
    pub fn successor(&self) -> Self {
        Self::start(&self.binary, &self.directory, &self.arguments)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// The output of `gangway stats`.
    pub fn stats(&self, flags: &str) -> String {
        self.control("stats", flags)
    }

    /// The output of a command that talks to the control socket.
    pub fn control(&self, verb: &str, arguments: &str) -> String {
        run(command(&self.binary, &format!("{verb} --control control.sock {arguments}"))
            .current_dir(&self.directory))
    }

    pub fn report(&self) -> Value {
        serde_json::from_str(&self.stats("--json")).expect("stats prints JSON")
    }

    /// One device's entry in the report.
    pub fn device(&self, name: &str) -> Value {
        let report = self.report();
        let mut devices = report["devices"].as_array().into_iter().flatten();
        devices
            .find(|device| device["name"] == name)
            .unwrap_or_else(|| panic!("no {name} in {report}"))
            .clone()
    }

    pub fn counter(&self, device: &str, counter: &str) -> u64 {
        self.device(device)[counter]
            .as_u64()
            .unwrap_or_else(|| panic!("{device} has no counter {counter}"))
    }

    /// The frames that a port has dropped, for any cause.
    pub fn drops(&self, device: &str) -> u64 {
        let device = self.device(device);
        let drops =
            device.as_object().into_iter().flatten().filter(|(key, _)| key.contains("_dropped_"));
        drops
            .filter_map(|(_, count)| count.as_u64())
            .reduce(|sum, count| sum + count)
            .expect("it is a port")
    }

    #[track_caller]
    pub fn wait_for_counter(&self, device: &str, counter: &str, value: u64) {
        wait_until(&format!("{device} has {counter} = {value}"), || {
            self.counter(device, counter) >= value
        });
        assert_eq!(self.counter(device, counter), value, "{device}'s {counter}");
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the daemon logs '{text}'"), || self.process.log().contains(text));
    }

    /// The path of `name` in the daemon's directory under /proc.
    pub fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.process.id()).into()
    }

    /// The /proc directories of the daemon's threads.
    pub fn threads(&self) -> impl Iterator<Item = PathBuf> {
        let threads = fs::read_dir(self.proc("task")).expect("the daemon is alive");
        threads.filter_map(|thread| Some(thread.ok()?.path()))
    }

    pub fn threads_named(&self, name: &str) -> Vec<PathBuf> {
        let has_name = |thread: &PathBuf| {
            fs::read_to_string(thread.join("comm")).is_ok_and(|comm| comm.trim() == name)
        };
        self.threads().filter(has_name).collect()
    }

    /// How many files, threads and mappings the daemon has. The kernel and tokio end their helper
    /// threads when they see fit, and the C library keeps anonymous mappings for reuse.
    pub fn holdings(&self) -> [usize; 3] {
        let is_ours = |thread: &PathBuf| {
            fs::read_to_string(thread.join("comm"))
                .is_ok_and(|name| !name.starts_with("iou-") && name != "control\n")
        };
        let maps = fs::read_to_string(self.proc("maps")).expect("the daemon is alive");
        [
            fs::read_dir(self.proc("fd")).expect("the daemon is alive").count(),
            self.threads().filter(is_ours).count(),
            maps.lines().filter(|mapping| mapping.contains('/')).count(),
        ]
    }

    /// The CPU time of all threads that are alive.
    pub fn cpu_time(&self) -> Duration {
        let stats =
            self.threads().filter_map(|thread| fs::read_to_string(thread.join("schedstat")).ok());
        let nanos: u64 = stats.filter_map(|stat| stat.split(' ').next()?.parse::<u64>().ok()).sum();
        assert!(nanos > 0, "this kernel has no schedstat");
        Duration::from_nanos(nanos)
    }

    /// Resident memory in KiB, with the guest pages that the daemon has touched.
    pub fn resident_kib(&self) -> u64 {
        self.status_kib("VmRSS:")
    }

    /// Resident memory in KiB that is the daemon's own.
    pub fn private_kib(&self) -> u64 {
        self.status_kib("RssAnon:")
    }

    fn status_kib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(self.proc("status")).expect("the daemon is alive");
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok())
            .expect("status has the field")
    }
}
