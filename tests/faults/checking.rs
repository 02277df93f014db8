//! What `check` and `reload` take for an error, and what for a warning.

use std::fs;

use gangway_rig::{Network, command};

use super::{table, write_config};
use crate::support::*;

/// Returns the warnings of a command that must succeed.
#[track_caller]
fn warnings(directory: &std::path::Path, arguments: &str) -> String {
    let output = command(BINARY, arguments).current_dir(directory).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{arguments}: {message}");
    message
}

#[test]
fn check_fails_for_what_will_not_start() {
    let (_network, dead, directory) = (Network::enter(), DeadMount::new(), scratch());
    let _lock = lock_image(&directory.path().join("disk.img"));
    for (text, cause) in [
        (table("a", "disk.img", ""), "locked by another device or program"),
        (table("a", dead.path("image"), ""), "no answer yet from the store"),
        (table("missing/a", "disk.img", "lock = false"), "its directory is missing"),
        ("[[net]]\nsocket = 'disk.img'".into(), "it exists and is not a socket"),
        ("[[uplink]]\nxdp = 'nic7'".into(), "there is no interface nic7"),
        ("control-group = 'no-such-group'".into(), "there is no such group"),
    ] {
        fs::write(directory.path().join("a.toml"), text).unwrap();
        assert_refused(directory.path(), "check --config a.toml", cause);
    }
    let incoming = "check --blk socket=a.sock,path=disk.img,incoming=on";
    assert!(warnings(directory.path(), incoming).contains("until its guest comes"));
}

#[test]
fn a_full_store_a_down_link_and_the_daemons_own_locks_are_only_warnings() {
    let (network, mount) = (Network::enter(), Mount::tmpfs("1M"));
    let thin = table("thin", mount.add_sparse("thin.img", 1 << 20), "");
    let host = serve_file(&(thin.clone() + "[[uplink]]\ntap = 'tap0'\n"), "");
    let _filler = mount.fill();
    assert_eq!(Disk::connect(&host, "thin.sock").write(0, &[1; 4096]), IO_ERROR);
    network.ip("link set tap0 down");
    assert_eq!(await_condition(&host, "tap0", "link-down"), "the interface tap0 is down");

    let said = warnings(host.directory.path(), "reload --control control.sock");
    assert!(said.contains("thin: its store is full") && said.contains("tap0 is down"), "{said}");
    for flags in ["", "--control control.sock"] {
        let said = warnings(host.directory.path(), &format!("check --config gangway.toml {flags}"));
        for warning in ["is full", "tap0 is down", "locked by the running daemon"] {
            assert!(said.contains(warning), "{said}");
        }
    }

    // Another daemon's lock is not this one's.
    let other = Host::start("--blk socket=disk.sock,path=disk.img");
    write_config(&host, &(thin + &table("taken", other.path("disk.img"), "")));
    assert_daemon_refuses(&host, "check", "--config gangway.toml", "another device or program");
}

#[test]
fn a_store_that_has_lost_writes_shows_for_good() {
    let store = FakeStore::new(image());
    let mut host = Host::start(&format!("--blk socket=disk.sock,path={}", store.path().display()));
    let mut disk = Disk::connect(&host, "disk.sock");
    store.contents().fault = Some(fuser::Errno::EIO);
    assert_eq!(disk.flush(), IO_ERROR);
    assert!(await_condition(&host, "disk", "store-failing").contains("has lost writes"));
    host.expect_failure("cannot flush disk");
}
