//! `gangway-guest`: what a tenant runs inside a guest.

mod coalesce;
mod disk;
mod doctor;

use std::process::ExitCode;

use clap::Parser;

/// Opens sealed disks, checks zero-copy, and sets a gangway port's rules, from inside a guest.
#[derive(Parser)]
#[command(name = "gangway-guest", version)]
enum Command {
    /// Show or change how the host merges TCP segments for an interface
    Coalesce(coalesce::Coalesce),
    /// Encrypted disks that the host cannot change or roll back unnoticed
    #[command(subcommand)]
    Disk(disk::Command),
    /// Say for each disk and interface whether zero-copy is at work, and if not, why
    Doctor,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Coalesce(arguments) => coalesce::run(&arguments),
        Command::Disk(command) => disk::run(command),
        Command::Doctor => doctor::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gangway-guest: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn the_manuals_examples_parse() {
    let address = format!("192.0.2.1:7461/{}/{}", "0".repeat(64), "0".repeat(32));
    for page in
        [include_str!("../../../docs/coalescing.md"), include_str!("../../../docs/sealed-disks.md")]
    {
        let page = page.replace("ADDRESS", &address);
        let examples: Vec<_> =
            page.lines().filter(|line| line.starts_with("gangway-guest ")).collect();
        assert!(!examples.is_empty());
        for example in examples {
            Command::try_parse_from(example.split_whitespace().take_while(|&word| word != "#"))
                .unwrap();
        }
    }
}
