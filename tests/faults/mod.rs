//! One fault costs one device, and loses nothing.

mod checking;
mod full;
mod hung;
mod identity;
mod limits;
mod mixed;
mod starts;

use std::fs;
use std::path::Path;

use gangway_rig::Daemon;

/// A disk's table in the configuration file.
fn table(name: &str, image: impl AsRef<Path>, more: &str) -> String {
    format!("[[blk]]\nsocket = '{name}.sock'\npath = '{}'\n{more}\n", image.as_ref().display())
}

fn write_config(host: &Daemon, text: &str) {
    fs::write(host.path("gangway.toml"), text).unwrap();
}
