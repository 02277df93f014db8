//! SIGHUP and `gangway reload`.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

fn disk(name: &str, more: &str) -> String {
    format!("[[blk]]\nsocket = '{name}.sock'\nnull = '1M'\n{more}\n")
}

#[test]
fn a_reload_touches_only_what_differs() {
    let before =
        [disk("same", ""), disk("slowed", ""), disk("remade", ""), disk("gone", "")].concat();
    let host = serve_file(&before, "--blk socket=flag.sock,null=1M");
    host.control("add", "blk socket=live.sock,null=1M");
    let mut untouched = ["same", "slowed", "flag", "live"]
        .map(|name| Disk::connect(&host, &format!("{name}.sock")));
    let _displaced = ["remade.sock", "gone.sock"].map(|socket| Disk::connect(&host, socket));

    let after = [
        disk("new", ""),
        disk("remade", "readonly = true"),
        disk("slowed", "iops = 500"),
        disk("same", "# A note"),
    ];
    fs::write(host.path("gangway.toml"), after.concat()).unwrap();
    host.process.signal(Signal::HUP);
    host.wait_for_log("reloaded");
    for news in ["slowed: changed", "remade: restarted", "gone: removed", "new: added"] {
        assert!(host.process.log().contains(news), "{news}");
    }
    assert_eq!(
        states(&host),
        "flag connected, live connected, new waiting, remade waiting, slowed connected, same connected"
    );
    assert!(
        untouched.iter_mut().all(|disk| disk.read(0, 512).is_ok())
            && !host.path("gone.sock").exists()
    );
    assert_eq!(Disk::connect(&host, "remade.sock").write(0, &[0; 512]), IO_ERROR);
    assert_eq!(host.control("reload", ""), "nothing differs");
}

#[test]
fn a_bad_file_changes_nothing() {
    let host = serve_file("[[blk]]\nsocket = 'disk.sock'\npath = 'disk.img'", "");
    host.control("add", "blk socket=live.sock,null=1M");
    let mut running = Disk::connect(&host, "disk.sock");
    for (text, cause) in [
        (disk("new", "[[blk"), "gangway.toml:4"),
        (disk("new", "quues = 1"), "did you mean 'queues'"),
        (disk("live", "name = 'other'"), "live.sock is used twice"),
        (disk("new", "[[blk]]\nsocket = 'disk.sock'\npath = 'dsik.img'"), "dsik.img: No such file"),
    ] {
        fs::write(host.path("gangway.toml"), text).unwrap();
        assert_daemon_refuses(&host, "reload", "", cause);
        host.wait_for_log(cause);
        assert_eq!(states(&host), "disk connected, live waiting");
        running.assert_works();
    }
    fs::remove_file(host.path("gangway.toml")).unwrap();
    host.process.signal(Signal::HUP);
    host.wait_for_log("cannot read gangway.toml");
    running.assert_works();
}

#[test]
fn a_new_device_that_cannot_start_fails_alone() {
    let host = serve_file("", "");
    fs::write(
        host.path("gangway.toml"),
        disk("good", "[[blk]]\nsocket = 'bad.sock'\npath = 'missing.img'"),
    )
    .unwrap();
    assert_daemon_refuses(&host, "reload", "", "not every device runs");
    assert_eq!(states(&host), "good waiting, bad failed");
}

#[test]
fn the_file_takes_over_a_live_device_and_outranks_a_live_change_once_it_changes() {
    let mut host = serve_file(&disk("listed", "iops = 100"), "");
    host.control("add", "blk socket=live.sock,null=1M");
    host.control("set", "listed iops=200");
    let mut live = Disk::connect(&host, "live.sock");
    let shown = |host: &Host, at: usize| {
        let device = &answer(host, "list", "")["devices"][at];
        json!([device["origin"], device["keys"]["iops"]])
    };
    fs::write(host.path("gangway.toml"), disk("listed", "iops = 100") + &disk("live", "")).unwrap();
    assert_eq!(host.control("reload", ""), "nothing differs");
    assert!(live.read(0, 512).is_ok());
    host.process.kill();
    host.start_again();
    assert_eq!([shown(&host, 0), shown(&host, 1)], [json!(["file", "200"]), json!(["file", null])]);

    fs::write(host.path("gangway.toml"), disk("listed", "iops = 300")).unwrap();
    assert_eq!(host.control("reload", ""), "listed: changed\nlive: removed");
    assert_eq!(shown(&host, 0), json!(["file", "300"]));
}

#[test]
fn sighup_does_not_end_a_daemon_that_has_no_file() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    host.process.signal(Signal::HUP);
    host.wait_for_log("has no --config");
    Disk::connect(&host, "disk.sock").assert_works();
}
