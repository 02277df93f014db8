//! What worked with the first release, and what it stored, against today's daemon.
//! `restarts::disks` has its inflight log, and `faults::identity` a guest that it started.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use gangway_rig::{Daemon, Network, command, run};
use serde_json::Value;

use crate::support::*;

/// Every setting and key that it had, but for `xdp`, which takes a NIC.
const FILE: &str = r#"
poll-cpus = "0"
spin = "100us"
max-spin = "1ms"
control-group = 0
state = "kept.state"
metrics = 9477
keep-taps = false

[[blk]]
socket = "disk.sock"
name = "disk"
mode = "server"
socket-owner = 0
socket-group = 0
socket-mode = "0660"
interrupt-delay = "100us"
incoming = false
path = "disk.img"
direct = false
readonly = false
discard = true
block-size = 512
lock = true
format = "raw"
iops = "20K"
bandwidth = "400M"
queues = 4
serial = "one"
seg-max = 64
size-max = "1M"

[[blk]]
socket = "broken.sock"
path = "missing.img"

[[net]]
socket = "port.sock"
mac = "52:54:00:00:00:01"
queues = 2
switch = "left"
vlan = 7
tx-rate = "1Gbit"
tx-pps = "1M"
rx-rate = "1Gbit"
rx-pps = "1M"
coalesce = true
coalesce-segments = 16
coalesce-hold = "20us"
coalesce-max-hold = "1s"

[[uplink]]
tap = "tap0"
name = "up"
switch = "left"
max-macs = 100
mac-age = "60s"
"#;
const FLAGS: &str =
    "--config gangway.toml --blk socket=null.sock,null=1M --net socket=far.sock,mode=client";
/// Each with its arguments, in an order that works.
const REQUESTS: [(&str, &str); 9] = [
    ("add", "blk socket=live.sock,null=1M,iops=5"),
    ("add", "net socket=gone.sock"),
    ("set", "disk iops=10K --unset bandwidth"),
    ("set", "port coalesce=off"),
    ("resize", "disk 16M"),
    ("remove", "gone --force"),
    ("list", ""),
    ("stats", ""),
    ("reload", ""),
];

fn start(binary: &str, directory: &Path) -> Daemon {
    fs::write(directory.join("gangway.toml"), FILE).unwrap();
    Daemon::start(Path::new(binary), directory, FLAGS)
}

fn ask(client: &str, daemon: &Daemon, verb: &str, arguments: &str) -> Value {
    let mut client = command(client, &format!("{verb} --control control.sock --json {arguments}"));
    // `reload` fails for the broken disk, and still answers.
    let output = client.current_dir(daemon.path(".")).output().unwrap();
    let answer = String::from_utf8(output.stdout).unwrap();
    let directory = daemon.path("").display().to_string();
    serde_json::from_str(&answer.replace(&directory, ""))
        .unwrap_or_else(|_| panic!("{verb}: {answer}"))
}

/// Fields may be added. Counters and the wording of a failure may differ.
#[track_caller]
fn assert_kept(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().for_each(|(field, value)| {
            let kept = new.get(field).unwrap_or_else(|| panic!("{place} has lost {field}"));
            assert_kept(value, kept, &format!("{place}.{field}"));
        }),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new, place));
        }
        (Value::Number(_), Value::Number(_)) if place.starts_with("stats.") => {}
        (Value::String(_), Value::String(_)) if place.ends_with(".failure") => {}
        _ => assert_eq!(old, new, "{place}"),
    }
}

/// The type of each metric, and the name and labels of each sample.
fn series() -> BTreeSet<String> {
    let reply = http_get("/metrics");
    let lines =
        reply.lines().filter(|line| line.starts_with("gangway_") || line.starts_with("# TYPE"));
    lines.map(|line| line.rsplit_once("} ").map_or(line, |(series, _)| series).to_owned()).collect()
}

#[test]
fn its_keys_requests_fields_and_metrics_still_work() {
    let session = |binary: &str, client: &str| {
        Network::enter().ip("link set lo up");
        let directory = scratch();
        let daemon = start(binary, directory.path());
        (REQUESTS.map(|(verb, arguments)| ask(client, &daemon, verb, arguments)), series())
    };
    let (old_answers, old_series) = session(FIRST_RELEASE, FIRST_RELEASE);
    assert!(old_series.len() > 100);
    for client in [FIRST_RELEASE, BINARY] {
        let (answers, series) = session(BINARY, client);
        for (((verb, _), old), new) in REQUESTS.iter().zip(&old_answers).zip(&answers) {
            assert_kept(old, new, verb);
        }
        assert_eq!(old_series.difference(&series).next(), None);
    }
}

#[test]
fn its_commands_keep_their_flags() {
    let flags = |binary: &str, verb: &str| -> BTreeSet<String> {
        let help = run(&mut command(binary, &format!("{verb} -h")));
        // What follows is about the keys, and only looks like flags.
        let lines = help.lines().take_while(|line| !line.starts_with("Specs"));
        let options = lines.map(str::trim).filter(|line| line.starts_with('-'));
        let words = options.flat_map(|line| {
            line.split([' ', ',']).filter(|it| !it.is_empty()).take_while(|it| it.starts_with('-'))
        });
        words.map(str::to_owned).collect()
    };
    let help = run(&mut command(FIRST_RELEASE, "-h"));
    let commands = help
        .split_once("Commands:\n")
        .unwrap()
        .1
        .lines()
        .map_while(|line| line.split_whitespace().next());
    let verbs: Vec<_> = commands.filter(|&verb| verb != "help").collect();
    assert!(verbs.len() > 10, "{help}");
    for verb in verbs {
        assert_eq!(
            flags(FIRST_RELEASE, verb).difference(&flags(BINARY, verb)).next(),
            None,
            "{verb}"
        );
    }
}

#[test]
fn its_state_file_opens_whole() {
    Network::enter().ip("link set lo up");
    let directory = scratch();
    let mut old = start(FIRST_RELEASE, directory.path());
    for (verb, arguments) in &REQUESTS[..6] {
        ask(FIRST_RELEASE, &old, verb, arguments);
    }
    assert!(old.process.terminate().success());
    old.start_again();
    let before = ask(FIRST_RELEASE, &old, "list", "");
    assert!(["live.sock", "10K"].iter().all(|change| before.to_string().contains(change)));
    assert!(old.process.terminate().success());
    assert_kept(&before, &ask(BINARY, &start(BINARY, directory.path()), "list", ""), "list");
}
