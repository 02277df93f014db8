//! `gangway-guest doctor`: whether each disk and interface saves the copy through swiotlb, and why not.

mod disks;
mod interfaces;
mod pool;
mod sysfs;

use std::io::{self, Write};

use anyhow::ensure;
use pool::Pool;

pub fn run() -> anyhow::Result<()> {
    let pool = Pool::find();
    let mut findings = vec![("kernel".to_owned(), pool.describe())];
    findings.extend(disks::examine(&pool)?);
    findings.extend(interfaces::examine(&pool)?);
    let mut output = io::stdout().lock();
    for (subject, verdict) in findings {
        writeln!(output, "{}: {verdict}", subject.escape_debug())?;
    }
    ensure!(matches!(pool, Pool::On { .. }), "this kernel has no shared pool");
    Ok(())
}
