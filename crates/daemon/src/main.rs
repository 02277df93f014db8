//! The `gangway` binary.

mod allocator;
mod check;
mod cli;
mod client;
mod config;
mod control;
#[cfg(test)]
mod docs;
mod doctor;
mod forwarding;
mod host;
mod inspect;
mod log;
mod manual;
mod metrics;
mod sandbox;
mod serve;
mod socket;
mod sweeper;
mod threads;

use std::process::ExitCode;

use cli::Command;
use client::{args, capture, copies, devices, stats, top, vm};

fn main() -> ExitCode {
    let (code, message) = match cli::parse(std::env::args_os()).map(run) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (1, format!("{error:#}")),
        Err(mistake) => (2, mistake),
    };
    let priority = if log::goes_to_journal() { "<3>" } else { "" };
    eprintln!("{priority}gangway: {message}");
    ExitCode::from(code)
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(flags) => serve::run(flags),
        Command::Check(flags) => check::run(&flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::List { question, name } => devices::list(&question, name),
        Command::Add { question, kind, spec } => devices::add(&question, kind, spec),
        Command::Remove { question, name, force, delete_tap } => {
            devices::remove(&question, name, force, delete_tap)
        }
        Command::Plug(flags) => vm::plug(&flags),
        Command::Unplug(flags) => vm::unplug(&flags),
        Command::Set { question, name, keys, unset } => devices::set(&question, name, keys, unset),
        Command::Resize { question, name, size } => {
            devices::resize(&question, name, size.unwrap_or_default())
        }
        Command::Copy(command) => copies::run(command),
        Command::Reload(question) => devices::reload(&question),
        Command::Args(flags) => args::run(&flags),
        Command::Stats { question, name } => stats::run(&question, name),
        Command::Top(flags) => top::run(&flags),
        Command::Capture(flags) => capture::run(flags),
        Command::Completions { shell } => client::print(&manual::completions(shell)),
        Command::Man => Ok(manual::write_page(&mut std::io::stdout())?),
    }
}
