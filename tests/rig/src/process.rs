//! Child processes that end with their owner.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{ffi::OsStr, thread};

use rustix::process::{Pid, Signal, kill_process};

/// How long anything may take before it counts as stuck. Emulated guests on busy CPUs are slow.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// A command whose `arguments` are separated by white space.
pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace());
    command
}

/// Runs a command that must succeed, and returns its output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| missing(command, &error));
    assert!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn missing(command: &Command, error: &std::io::Error) -> ! {
    panic!(
        "cannot run {:?}: {error}; `make test` and `make bench` install the tools",
        command.get_program()
    )
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Killed when dropped. If that is during a panic, its log is printed.
pub struct Process {
    child: Child,
    /// Under a lock only so that threads can share the process.
    lines: Mutex<Receiver<String>>,
    log: PathBuf,
}

impl Process {
    /// Runs `command` in `directory`, with its standard error going to `name`.log there.
    pub fn spawn(mut command: Command, directory: &Path, name: &str) -> Self {
        let log = directory.join(format!("{name}.log"));
        command.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped());
        File::create(&log).expect("the directory is writable");
        // Appending lets QEMU open the same log for the guest's console.
        command.stderr(File::options().append(true).open(&log).expect("it was just made"));
        let mut child = command.spawn().unwrap_or_else(|error| missing(&command, &error));
        let output = BufReader::new(child.stdout.take().expect("it was piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = output.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Self { child, lines: lines.into(), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().expect("it is our child").is_some()
    }

    /// Whether its main thread has ended. Others may be unable to.
    pub fn is_dead(&self) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap_or_default();
        stat.rsplit_once(") ").is_none_or(|(_, rest)| rest.starts_with('Z'))
    }

    /// Waits until `is_ready`, and gives up at once if the process ends first.
    #[track_caller]
    pub fn wait_until_ready(&mut self, is_ready: impl Fn(&Self) -> bool) {
        wait_until(&format!("the process behind {} is ready", self.log.display()), || {
            assert!(!self.has_exited(), "the process did not start");
            is_ready(self)
        });
    }

    pub fn say(&mut self, line: &str) {
        let input = self.child.stdin.as_mut().expect("it was piped");
        writeln!(input, "{line}").expect("the process has stopped reading");
    }

    /// The next line of standard output, unless the process ends or stays silent for `patience`.
    pub fn hear(&mut self, patience: Duration) -> Option<String> {
        self.lines.get_mut().ok()?.recv_timeout(patience).ok()
    }

    /// Standard output, up to and with the first line that contains `marker`.
    #[track_caller]
    pub fn hear_until(&mut self, marker: &str) -> Vec<String> {
        match self.try_to_hear(marker) {
            Ok(heard) => heard,
            Err(heard) => panic!("no '{marker}' came after:\n{}", heard.join("\n")),
        }
    }

    /// Likewise. The error is all that came in its place.
    pub(crate) fn try_to_hear(&mut self, marker: &str) -> Result<Vec<String>, Vec<String>> {
        let mut heard: Vec<String> = Vec::new();
        while !heard.last().is_some_and(|line| line.contains(marker)) {
            let Some(line) = self.hear(PATIENCE) else { return Err(heard) };
            heard.push(line);
        }
        Ok(heard)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("it is our child");
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).expect("it is our child");
    }

    /// Sends SIGTERM and waits for the end.
    pub fn terminate(&mut self) -> ExitStatus {
        if !self.has_exited() {
            self.signal(Signal::TERM);
        }
        wait_until("the process ends", || self.has_exited());
        self.child.wait().expect("it is our child")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either call fails only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {} ---\n{}", self.log.display(), self.log());
        }
    }
}
