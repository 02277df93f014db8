//! The daemon as an operator meets it.

mod args;
mod config_file;
mod live;
mod package;
mod reload;
mod seeing;

use std::fs;

use serde_json::Value;

use crate::support::*;

/// Starts a daemon on `gangway.toml`, which has `text`.
fn serve(text: &str, flags: &str) -> Host {
    let directory = scratch();
    fs::write(directory.path().join("gangway.toml"), text).unwrap();
    Host::start_in(directory, &format!("--config gangway.toml {flags}"))
}

fn json(host: &Host, verb: &str, arguments: &str) -> Value {
    serde_json::from_str(&host.control(verb, &format!("--json {arguments}"))).unwrap()
}

/// Each device's name and state.
fn states(host: &Host) -> String {
    let list = json(host, "list", "");
    let describe = |device: &Value| {
        format!("{} {}", device["name"].as_str().unwrap(), device["state"].as_str().unwrap())
    };
    list["devices"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn assert_daemon_refuses(host: &Host, verb: &str, arguments: &str, cause: &str) {
    assert_refused(
        host.directory.path(),
        &format!("{verb} --control control.sock {arguments}"),
        cause,
    );
}
