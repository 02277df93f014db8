//! The `gangway` binary.

mod allocator;
mod check;
mod cli;
mod config;
mod control;
mod endpoint;
mod resize;
mod sandbox;
mod serve;
mod socket;
mod stats;

use std::process::ExitCode;

use cli::Command;

fn main() -> ExitCode {
    let outcome = match cli::parse() {
        Ok(Command::Serve(config)) => serve::run(config),
        Ok(Command::Stats { control, json }) => stats::show(&control, json),
        Ok(Command::Check(config)) => check::run(&config),
        Ok(Command::Resize { control, name, size }) => resize::run(&control, name, size),
        Err(mistake) => {
            eprintln!("gangway: {mistake}");
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gangway: {error:#}");
            ExitCode::FAILURE
        }
    }
}
