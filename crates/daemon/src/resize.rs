//! `gangway resize`: asks a running daemon to grow a disk.

use std::io::Write;
use std::path::Path;

use crate::control::{self, Request};

pub fn run(control: &Path, name: String, size: Option<u64>) -> anyhow::Result<()> {
    let reply = control::ask(control, &Request::Resize { name: name.clone(), size })?;
    let news = match reply["notified"].as_bool() {
        Some(true) => "its VMM has been told",
        _ => "no VMM that takes notices is connected, so the next to start will see that",
    };
    Ok(writeln!(std::io::stdout(), "{name} has {} bytes; {news}", reply["size"])?)
}
