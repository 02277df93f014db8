//! The `gangway` binary.

mod cli;
mod config;
mod control;
mod endpoint;
mod serve;
mod socket;
mod stats;

use std::process::ExitCode;

use cli::Command;

fn main() -> ExitCode {
    let outcome = match cli::parse() {
        Ok(Command::Serve(config)) => serve::run(config),
        Ok(Command::Stats { control, json }) => stats::show(&control, json),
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
