//! `gangway plug` and `gangway unplug`.

use std::fs;

use crate::support::*;

const DISK: &str = "[[blk]]\nsocket = 'disk.sock'\npath = 'disk.img'\n";
const PORT: &str = "[[net]]\nsocket = 'net.sock'\n";

#[test]
fn a_vms_devices_come_and_go_together_and_no_other_is_touched() {
    let mut host = Host::start("--net socket=other.sock");
    let file = host.path("vm.toml");
    let write = |text: &str| fs::write(&file, text).unwrap();
    write(&format!("{DISK}[[blk]]\nsocket = 'late.sock'\npath = 'missing.img'\n"));
    assert_daemon_refuses(&host, "plug", "web vm.toml", "vm.toml:4: ");
    assert_eq!(states(&host), "other waiting");

    write(&format!("{DISK}{PORT}"));
    assert_eq!(host.control("plug", "web vm.toml --incoming"), "disk is added\nnet is added");
    assert_eq!(host.control("plug", "web vm.toml"), "");
    assert_daemon_refuses(&host, "plug", "mail vm.toml", "a device named disk already");
    assert_eq!(host.control("unplug", "mail"), "");

    // As after a crash of the host, and an edit.
    host.process.kill();
    host.start_again();
    write(&format!("{DISK}iops = 100\n"));
    assert_eq!(host.control("plug", "web vm.toml"), "disk is added");
    assert_eq!(states(&host), "disk waiting, other waiting");

    let mut disk = Disk::connect(&host, "disk.sock");
    write(&format!("{DISK}{PORT}"));
    assert_eq!(host.control("plug", "web vm.toml"), "net is added");
    assert_daemon_refuses(&host, "unplug", "web", "a VMM is still using disk");
    disk.assert_works();
    drop(disk);
    assert_eq!(host.control("unplug", "web"), "disk is removed\nnet is removed");
    assert_eq!(states(&host), "other waiting");
}
