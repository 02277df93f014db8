//! The commands that pause, copy and move running disks.

use std::io::IsTerminal;
use std::path::{PathBuf, absolute};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;

use super::table::scaled;
use super::{Question, items, text};
use crate::control::{Request, SnapshotFile};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy running disks to new files, all as they were at one moment
    Snapshot {
        #[command(flatten)]
        question: Question,
        /// A disk's name, and the file to make. Repeat both for more disks
        #[arg(required = true, num_args = 2.., value_names = ["NAME", "FILE"])]
        pairs: Vec<String>,
        /// Copy the data even where the store could share it
        #[arg(long)]
        no_reflink: bool,
    },
    /// Carry a running disk's image to another place
    Move {
        #[command(flatten)]
        question: Question,
        /// The disk's name
        name: String,
        /// A new file
        path: PathBuf,
        /// The path is a block device, and its data may be destroyed
        #[arg(long)]
        overwrite: bool,
    },
    /// Give up a disk's snapshot or move
    Cancel {
        #[command(flatten)]
        question: Question,
        /// The disk's name
        name: String,
    },
    /// Flush disks and hold their requests, for a snapshot of their store
    Pause {
        #[command(flatten)]
        question: Question,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// When they resume by themselves [default: 10s]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
    },
    /// End a pause, and fail if it had ended before
    Resume {
        #[command(flatten)]
        question: Question,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let each = |reply: &Value, verb: &str| {
        items(reply, "names").map(|it| format!("{} is {verb}\n", text(it))).collect()
    };
    match command {
        Command::Snapshot { question, pairs, no_reflink } => {
            let (pairs, odd) = pairs.as_chunks();
            ensure!(odd.is_empty(), "give a file after each disk's name");
            let file = |[name, path]: &[String; 2]| {
                Ok(SnapshotFile { name: name.clone(), path: absolute(path)? })
            };
            let files = pairs.iter().map(file).collect::<anyhow::Result<_>>()?;
            let line = |file: &Value| {
                format!("{} has a snapshot in {}\n", text(&file["name"]), text(&file["path"]))
            };
            let names: Vec<&String> = pairs.iter().map(|[name, _]| name).collect();
            let request = Request::Snapshot { files, reflink: Some(!no_reflink) };
            ask_patiently(&question, &names, &request, |reply| {
                items(reply, "files").map(line).collect()
            })
        }
        Command::Move { question, name, path, overwrite } => {
            let request = Request::Move { name: name.clone(), path: absolute(path)?, overwrite };
            ask_patiently(&question, &[&name], &request, |reply| {
                let [new, old] = ["path", "old_path"].map(|field| text(&reply[field]));
                format!(
                    "{name} now runs on {new}. Write that wherever {old} is named; this disk no longer needs that image\n"
                )
            })
        }
        Command::Cancel { question, name } => question
            .ask(&Request::Cancel { name }, |it| {
                format!("{}'s copy is cancelled\n", text(&it["name"]))
            })
            .map(drop),
        Command::Pause { question, names, timeout } => {
            let timeout_ms = timeout.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
            question
                .ask(&Request::Pause { names, timeout_ms }, |reply| each(reply, "paused"))
                .map(drop)
        }
        Command::Resume { question, names } => {
            question.ask(&Request::Resume { names }, |reply| each(reply, "resumed")).map(drop)
        }
    }
}

/// Shows the progress of the disks' copies meanwhile, if there is a terminal for it.
fn ask_patiently(
    question: &Question,
    names: &[&String],
    request: &Request,
    put_in_words: impl FnOnce(&Value) -> String,
) -> anyhow::Result<()> {
    let (done, is_done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let shower = scope.spawn(move || {
            let look = |name: &&String| {
                let list =
                    question.daemon.ask(&Request::List { name: Some(name.to_string()) }).ok()?;
                Some(format!("{name}: {}", progress(&list["devices"][0])?))
            };
            while std::io::stderr().is_terminal()
                && is_done.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout)
            {
                // The cursor goes back, so that the next line replaces this one.
                eprint!("\x1b[K{}\r", names.iter().filter_map(look).collect::<Vec<_>>().join("; "));
            }
            if std::io::stderr().is_terminal() {
                eprint!("\x1b[K");
            }
        });
        let reply = question.daemon.ask(request);
        drop(done);
        let _ = shower.join();
        question.show(&reply?, put_in_words)
    })
}

/// Of a device as `list` gives it.
pub(super) fn progress(device: &Value) -> Option<String> {
    let copy = &device["copy"];
    let [done, left] = [copy["done"].as_f64()?, copy["left"].as_f64()?];
    let (percent, left) =
        (100.0 * done / (done + left).max(1.0), scaled(left, &["", "k", "M", "G", "T"]));
    Some(format!("{} to {}: {percent:.0}%, {left}B left", text(&copy["kind"]), text(&copy["path"])))
}
