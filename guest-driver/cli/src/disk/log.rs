//! A server logs to the kernel, since any file could be on its own disk.

use std::fmt::Display;
use std::io::Write;

use super::name::Name;

/// Standard error is /dev/kmsg by now, where each write is a line.
pub fn log(name: &Name, message: impl Display) {
    let line = format!("<3>gangway-guest: {name}: {message}\n");
    _ = std::io::stderr().write_all(line.as_bytes());
}
