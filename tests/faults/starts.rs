//! A device that cannot start keeps no other from it, and tries again by itself.

use std::fs;
use std::path::Path;

use gangway_rig::{Daemon, Network, command};
use rustix::process::Signal;

use super::{table, write_config};
use crate::support::*;

#[test]
fn a_reload_restarts_a_disk_on_an_image_for_any_change() {
    let host = serve_file(&table("disk", "disk.img", ""), "");
    for (name, socket, keys) in [
        ("disk", "disk", "serial = 'two'"),
        ("disk", "disk", "queues = 2"),
        ("renamed", "disk", "name = 'renamed'"),
        ("moved", "moved", "readonly = true"),
        ("moved", "moved", "lock = false"),
    ] {
        let sockets = fs::read_dir(&host.directory).unwrap().map(|file| file.unwrap().path());
        let old =
            sockets.filter(|path| path.ends_with("disk.sock") || path.ends_with("moved.sock"));
        let _guests: Vec<_> =
            old.map(|path| Disk::connect(&host, path.to_str().unwrap())).collect();
        write_config(&host, &table(socket, "disk.img", keys));
        host.control("reload", "");
        assert_eq!(states(&host), format!("{name} waiting"), "{keys}");
    }
    Disk::connect(&host, "moved.sock").assert_works();
}

#[test]
fn two_disks_swap_their_images_in_one_reload() {
    let directory = scratch();
    fs::write(directory.path().join("other.img"), [7; 4096]).unwrap();
    let both = |first, second| table("a", first, "") + &table("b", second, "");
    fs::write(directory.path().join("gangway.toml"), both("disk.img", "other.img")).unwrap();
    let host = Host::start_in(directory, "--config gangway.toml");
    write_config(&host, &both("other.img", "disk.img"));
    assert_eq!(host.control("reload", ""), "a: restarted\nb: restarted");
    assert_eq!(Disk::connect(&host, "a.sock").read(0, 512), Ok(vec![7; 512]));
}

#[test]
fn a_hung_file_system_a_lock_and_a_missing_store_each_cost_one_disk_until_they_heal() {
    let (dead, directory) = (DeadMount::new(), scratch());
    fs::write(directory.path().join("locked.img"), image()).unwrap();
    let lock = lock_image(&directory.path().join("locked.img"));
    // More than there are places for work that blocks.
    let hung = (0..100).map(|number| table(&format!("hung{number}"), dead.path("image"), ""));
    let healthy = table("locked", "locked.img", "")
        + &table("late", "late/disk.img", "")
        + &table("disk", "disk.img", "");
    fs::write(directory.path().join("gangway.toml"), hung.collect::<String>() + &healthy).unwrap();
    let host = Host::start_in(directory, "--config gangway.toml");
    await_condition(&host, "disk", "ok");
    Disk::connect(&host, "disk.sock").assert_works();

    for (name, condition, cause) in [
        ("hung0", "starting", "no answer yet from the store"),
        ("locked", "retrying", "in use, and locked"),
        ("late", "retrying", "No such file"),
    ] {
        assert!(await_condition(&host, name, condition).contains(cause), "{name}");
        let device = listed(&host, name);
        assert!(device["state"] == "failed" && device["failure"] == device["cause"], "{device}");
        assert!(host.control("list", "").contains(cause));
    }
    host.control("add", "blk socket=added.sock,null=1M");
    host.control("set", "hung1 iops=5");
    host.control("remove", "hung2");

    drop(lock);
    fs::create_dir(host.path("late")).unwrap();
    fs::write(host.path("late/disk.img"), image()).unwrap();
    for name in ["locked", "late"] {
        await_condition(&host, name, "ok");
        Disk::connect(&host, &format!("{name}.sock")).assert_works();
    }
    assert_daemon_refuses(&host, "reload", "", "not every device runs");
    write_config(&host, &healthy);
    host.control("reload", "");
    assert_eq!(states(&host), "added waiting, locked waiting, late waiting, disk waiting");
}

#[test]
fn a_daemon_ends_while_a_flags_file_system_hangs_and_serves_the_others_meanwhile() {
    let (dead, directory) = (DeadMount::new(), scratch());
    let flags = format!(
        "serve --blk socket=hung.sock,path={} --blk socket=disk.sock,path=disk.img",
        dead.path("image").display()
    );
    let mut daemon =
        gangway_rig::Process::spawn(command(BINARY, &flags), directory.path(), "gangway");
    daemon.wait_until_ready(|_| directory.path().join("disk.sock").exists());
    assert!(daemon.terminate().success() && !daemon.log().contains("ready;"));
}

#[test]
fn an_account_that_is_gone_costs_only_what_names_it() {
    let directory = scratch();
    let keys = r#"{"socket": "live.sock", "null": "1M", "socket-owner": "no-such-user"}"#;
    let device =
        format!(r#"{{"kind": "blk", "origin": "live", "declared": {keys}, "keys": {keys}}}"#);
    let state = format!(r#"{{"version": 1, "devices": [{device}]}}"#);
    fs::write(directory.path().join("control.sock.state"), state).unwrap();
    assert_refused(directory.path(), "check --control control.sock", "live, which was added live");

    let text = "control-group = 'no-such-group'\n".to_owned()
        + &table("disk", "disk.img", "")
        + "[[net]]\nsocket = 'net.sock'\nsocket-group = 'no-such-group'\n";
    fs::write(directory.path().join("gangway.toml"), text).unwrap();
    let host = Host::start_in(directory, "--config gangway.toml");
    assert_eq!(states(&host), "disk waiting, live failed, net failed");
    assert!(await_condition(&host, "live", "retrying").contains("there is no such user"));
    assert!(await_condition(&host, "net", "retrying").contains("gangway.toml:8: socket-group"));
    assert!(host.process.log().contains("control-group=no-such-group"));
    host.control("remove", "live");
}

#[test]
fn a_start_right_after_a_kill_waits_for_the_sockets() {
    let (network, directory) = (Network::enter(), scratch());
    network.ip("link set lo up");
    let flags = "--metrics 9477 --blk socket=disk.sock,path=disk.img --uplink tap=tap0";
    let mut daemon = Daemon::start(Path::new(BINARY), directory.path(), flags);
    for _ in 0..20 {
        // It holds on to everything until its successor is waiting.
        daemon.process.signal(Signal::STOP);
        daemon = std::thread::scope(|scope| {
            let successor = scope.spawn(|| daemon.successor());
            std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(..40)));
            daemon.process.signal(Signal::KILL);
            successor.join().unwrap()
        });
        Disk::connect(&daemon, "disk.sock").assert_works();
    }
}
