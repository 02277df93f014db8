//! Runs the daemon beside its peers: the same client, one core each, in alternating rounds.

mod bench;
mod cases;
mod disks;
mod dpdk;
mod fleet;
mod guests;
mod huge_pages;
mod idle;
mod image;
mod linux;
mod options;
mod parts;
mod ports;
mod relay;
mod report;
mod rounds;
mod scale;
mod shares;

use std::time::Instant;

use anyhow::{Result, ensure};
use bench::Bench;
use clap::Parser;
use options::Options;
use report::Report;

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(store) = options.serve_stock {
        return disks::serve_stock(store);
    }
    let mut cases = cases::all(&options);
    cases.retain(|case| case.is_chosen(&options));
    ensure!(!cases.is_empty(), "no case matches; some need --guests or --spdk");
    if options.list {
        cases.iter().for_each(|case| println!("{}", case.name));
        return Ok(());
    }

    let mut report = Report::new(&options)?;
    let (bench, start) = (Bench::set_up(options), Instant::now());
    for (number, case) in (1..).zip(&cases) {
        let seconds = start.elapsed().as_secs();
        println!("\n[{number} of {}, after {seconds} s] {}", cases.len(), case.name);
        report.add(&case.name, (case.measure)(&bench))?;
    }
    print!("\n{report}");
    Ok(())
}
