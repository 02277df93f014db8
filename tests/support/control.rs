//! Questions and commands for a running daemon.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use gangway_rig::{Daemon, wait_until};
use serde_json::Value;

use super::{Host, assert_refused, scratch};

/// Starts a daemon on `gangway.toml`, which has `text`.
pub fn serve_file(text: &str, flags: &str) -> Host {
    let directory = scratch();
    fs::write(directory.path().join("gangway.toml"), text).unwrap();
    Host::start_in(directory, &format!("--config gangway.toml {flags}"))
}

pub fn answer(host: &Daemon, verb: &str, arguments: &str) -> Value {
    serde_json::from_str(&host.control(verb, &format!("--json {arguments}"))).unwrap()
}

/// The whole reply of the metrics port 9477, in this thread's network.
pub fn http_get(path: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect("127.0.0.1:9477").unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut reply))
        .unwrap();
    reply
}

/// Each device's name and state.
pub fn states(host: &Daemon) -> String {
    let list = answer(host, "list", "");
    let describe = |device: &Value| {
        format!("{} {}", device["name"].as_str().unwrap(), device["state"].as_str().unwrap())
    };
    list["devices"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>().join(", ")
}

#[track_caller]
pub fn assert_daemon_refuses(host: &Daemon, verb: &str, arguments: &str, cause: &str) {
    assert_refused(&host.path("."), &format!("{verb} --control control.sock {arguments}"), cause);
}

/// One device's entry in `list`.
pub fn listed(host: &Daemon, name: &str) -> Value {
    let list = answer(host, "list", "");
    let found = list["devices"].as_array().unwrap().iter().find(|device| device["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {list}")).clone()
}

/// Waits until `list` shows the device in `condition`, and returns the cause.
#[track_caller]
pub fn await_condition(host: &Daemon, name: &str, condition: &str) -> String {
    let mut device = Value::Null;
    wait_until(&format!("{name} is {condition}"), || {
        device = listed(host, name);
        device["condition"] == condition
    });
    device["cause"].as_str().unwrap_or_default().to_owned()
}
