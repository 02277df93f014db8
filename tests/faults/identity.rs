//! A guest carries on only with the disk that it had.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use gangway_rig::{Base, Daemon, DiskLoad, Guest, GuestConfig, command, run};

use super::{table, write_config};
use crate::support::*;

const REFUSAL: &str = "its guest was running on another disk";

fn replace(host: &Daemon, store: &str) {
    host.control("remove", "--force disk");
    host.control("add", &format!("blk socket=disk.sock,{store}"));
}

fn shell(host: &Daemon, line: &str) {
    run(command("sh", "-ec").arg(line).current_dir(host.path(".")));
}

#[track_caller]
fn assert_turned_away(host: &Daemon, load: &mut DiskLoad) {
    load.top_up();
    assert!(load.try_to_reconnect(Base::Used).is_err());
    assert!(await_condition(host, "disk", "vmm-refused").contains(REFUSAL));
    assert_eq!(host.counter("disk", "reads") + host.counter("disk", "writes"), 0);
}

#[test]
fn a_guest_is_refused_by_any_other_disk_at_its_socket() {
    let mut host = Host::start("");
    host.control("add", "blk socket=disk.sock,path=disk.img");
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    load.run(100);
    shell(&host, "cp disk.img copy.img; cp -a disk.img clone.img");
    for store in ["path=copy.img", "path=clone.img", "null=1G"] {
        replace(&host, store);
        assert_turned_away(&host, &mut load);
    }
    host.process.kill();
    host.start_again();
    assert_turned_away(&host, &mut load);

    // What its VMM does when the guest resets the device.
    load.log.file.write_all_at(&vec![0; load.log.place.mmap_size as usize], 0).unwrap();
    assert_turned_away(&host, &mut load);
    let mut newcomer = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    await_condition(&host, "disk", "ok");

    replace(&host, "path=disk.img");
    assert_turned_away(&host, &mut newcomer);
}

#[test]
fn a_new_file_or_block_device_under_the_old_name_is_another_disk() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    host.control("remove", "--force disk");
    shell(&host, "rm disk.img; truncate -s 8M disk.img other.img");
    host.control("add", "blk socket=disk.sock,path=disk.img");
    assert_turned_away(&host, &mut load);

    let device = LoopDevice::new(&host.path("other.img"), 512);
    let store = format!("path={}", device.0.display());
    replace(&host, &store);
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    replace(&host, &store);
    load.reconnect(Base::Used);
    let other = LoopDevice::new(&host.path("disk.img"), 512);
    replace(&host, &format!("path={}", other.0.display()));
    assert_turned_away(&host, &mut load);
}

#[test]
fn a_disk_stays_itself_through_a_rename_a_new_serial_and_moves_of_its_image() {
    let device = LoopDevice::blank(64 << 20, 512);
    let mount = Mount::ext4(&device);
    let elsewhere = mount.path("disk.img").display().to_string();
    let mut host = serve_file(&table("disk", "disk.img", ""), "");
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    let mut path = "disk.img";
    for (next, keys) in [
        ("disk.img", "serial = 'new'"),
        ("moved.img", "name = 'new'"),
        (&elsewhere, ""),
        ("back.img", ""),
    ] {
        load.run(100);
        host.process.kill();
        drop(lock_image(&host.path(path)));
        shell(&host, &format!("[ {path} = {next} ] || mv {path} {next}"));
        write_config(&host, &table("disk", next, keys));
        host.start_again();
        // The guest may miss a daemon.
        host.process.kill();
        host.start_again();
        load.reconnect(Base::Used);
        path = next;
    }

    // A copy that keeps no attributes takes the operator's word.
    load.drain();
    let id = listed(&host, "disk")["id"].as_str().unwrap().to_owned();
    shell(&host, "cp back.img plain.img");
    replace(&host, "path=plain.img");
    assert_turned_away(&host, &mut load);
    assert!(await_condition(&host, "disk", "vmm-refused").ends_with(&format!("set resumes={id}")));
    host.control("set", &format!("disk resumes={id}"));
    load.reconnect(Base::Used);
    host.control("set", "disk --unset resumes");
    load.reconnect(Base::Used);
    load.run(100);
    load.assert_stored_in(&host.path("plain.img"));
}

#[test]
fn a_linux_guest_from_the_first_release_is_adopted_and_then_kept_to_its_disk() {
    let (directory, flags) = (scratch(), "--blk socket=disk.sock,path=disk.img");
    let mut old = Daemon::start(Path::new(FIRST_RELEASE), directory.path(), flags);
    let mut guest =
        Guest::boot(directory.path(), GuestConfig { disks: &["disk.sock"], ..GuestConfig::BARE });
    guest.verify_disk("vda", 2);
    assert!(old.process.terminate().success());
    let mut host = Host::start_in(directory, flags);
    guest.reverify_disk("vda", 2);

    // This daemon has never seen the guest, and so goes by the log alone.
    host.process.kill();
    fs::rename(host.path("disk.img"), host.path("own.img")).unwrap();
    fs::write(host.path("disk.img"), image()).unwrap();
    host.start_again();
    assert!(await_condition(&host, "disk", "vmm-refused").contains(REFUSAL));
    guest.run(
        "rmmod virtio_blk; modprobe virtio_blk >/dev/null 2>&1 & \
         until [ -e /sys/block/vda ]; do sleep 0.1; done; sleep 1",
    );
    assert_eq!(host.counter("disk", "reads"), 0, "a reset has got the guest in");

    replace(&host, "path=own.img");
    guest.run("until [ -e /dev/vda ]; do sleep 0.1; done");
    guest.reverify_disk("vda", 2);
}
