//! Stores that fill up.

use std::fs;
use std::time::Duration;

use gangway_rig::{Base, DiskLoad, Guest, GuestConfig, Monitor, PATIENCE};
use serde_json::json;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;

use crate::support::*;

fn serve_sparse(mount: &Mount, len: u64, more: &str) -> Host {
    let path = mount.add_sparse("thin.img", len);
    Host::start(&format!("--blk socket=disk.sock,path={}{more}", path.display()))
}

#[test]
fn writes_wait_in_order_also_while_a_vmm_with_no_log_stops_and_starts_the_queue() {
    let device = LoopDevice::blank(16 << 20, 512);
    let mounts = [Mount::tmpfs("1M"), Mount::ext4(&device)];
    let [split, packed] = [&[VIRTIO_BLK_F_FLUSH][..], &[VIRTIO_BLK_F_FLUSH, VIRTIO_F_RING_PACKED]];
    for (mount, features, keys) in [
        (&mounts[0], split, ",on-full=wait"),
        (&mounts[0], packed, " --on-full wait"),
        (&mounts[1], split, ",on-full=wait,direct=on"),
        (&mounts[1], split, ",on-full=wait,direct=off"),
    ] {
        let host = serve_sparse(mount, 64 << 20, keys);
        let mut disk = Disk::connect_with(&host, "disk.sock", features, 64, 0);
        assert_eq!(disk.write(0, &[9; 4096]), OK);
        let filler = mount.fill();
        // Only the first needs room. Each of the others overwrites a part of the one before.
        for (number, len) in [(1, 512 << 10), (2, 2048), (3, 1024), (4, 512)] {
            let data = disk.memory.allocate(len).unwrap();
            disk.memory.write(data.address, &vec![number; len as usize]).unwrap();
            disk.submit(VIRTIO_BLK_T_OUT, 0, &[data], &[]);
            assert!(await_condition(&host, "disk", "store-full").contains("wait for space"));
        }
        assert_eq!(listed(&host, "disk")["state"], "connected");
        // On a disk, requests that are taken together run side by side, as they may.
        if keys.ends_with("wait") {
            let base = disk.connection.stop(&disk.queue).unwrap();
            disk.connection.start(&disk.queue, base).unwrap();
            await_condition(&host, "disk", "store-full");
        }
        assert_eq!(disk.queue.wait(Duration::from_millis(300)).unwrap(), None, "{keys}");

        drop(filler);
        (0..4).for_each(|_| _ = disk.queue.wait(PATIENCE).unwrap().unwrap());
        await_condition(&host, "disk", "ok");
        assert_eq!(host.counter("disk", "errors"), 0);
        let stored = fs::read(mount.path("thin.img")).unwrap();
        assert_eq!([0, 512, 1024, 2048, 500 << 10].map(|at| stored[at]), [4, 3, 2, 1, 1], "{keys}");
    }
}

#[test]
fn requests_that_wait_for_room_outlast_restarts() {
    for packed in [false, true] {
        let mount = Mount::tmpfs("4M");
        let mut host = serve_sparse(&mount, DiskLoad::LEN as u64, ",on-full=wait");
        let mut load = DiskLoad::connect(&host.path("disk.sock"), packed, 0);
        load.run(20);
        let filler = mount.fill();
        for is_killed in [true, false, true] {
            while listed(&host, "disk")["condition"] != "store-full" {
                load.top_up();
            }
            match is_killed {
                true => host.process.kill(),
                false => assert!(host.process.terminate().success()),
            }
            host.start_again();
            load.reconnect(Base::Other);
        }
        drop(filler);
        load.run(500);
        load.assert_stored_in(&mount.path("thin.img"));
    }
}

#[test]
fn by_default_a_write_fails_and_a_sparse_image_gets_a_warning() {
    let mount = Mount::tmpfs("1M");
    for (keys, is_warned) in [("", true), (",on-full=fail --on-full wait", false)] {
        let host = serve_sparse(&mount, 1 << 20, keys);
        assert_eq!(host.process.log().contains("disk: its image is sparse"), is_warned);
        let _filler = mount.fill();
        assert_eq!(Disk::connect(&host, "disk.sock").write(0, &[1; 4096]), IO_ERROR);
        assert!(await_condition(&host, "disk", "store-full").contains("writes fail"));
    }
    assert!(!Host::start("--blk socket=disk.sock,path=disk.img").process.log().contains("sparse"));
}

#[test]
fn a_file_on_a_guests_ext4_is_intact_once_there_is_room() {
    let mount = Mount::tmpfs("64M");
    let mut host = serve_sparse(&mount, 64 << 20, " --on-full wait");
    let config =
        GuestConfig { disks: &["disk.sock"], machine: Monitor::ARGUMENTS, ..GuestConfig::BARE };
    let mut guest = Guest::boot(host.directory.path(), config);
    let digest = guest.make_data(16 << 20);
    guest.run("/sbin/mke2fs -q -t ext4 /dev/vda; mkdir /mnt; mount /dev/vda /mnt");

    let filler = mount.fill();
    guest.qemu.say("cp /tmp/data /mnt/file; umount /mnt");
    await_condition(&host, "disk", "store-full");
    host.process.kill();
    host.start_again();
    await_condition(&host, "disk", "store-full");
    let mut monitor = Monitor::connect(host.directory.path());
    ["stop", "cont"].into_iter().for_each(|verb| _ = monitor.execute(verb, json!({})));
    await_condition(&host, "disk", "store-full");

    drop(filler);
    guest.finish();
    guest.run("echo 3 >/proc/sys/vm/drop_caches; /sbin/e2fsck -fn /dev/vda; mount /dev/vda /mnt");
    assert_eq!(guest.run("sha256sum </mnt/file"), digest);
    assert_eq!(guest.run("dmesg | grep -iE 'I/O error|is not a head' || true"), "");
}

#[test]
fn changes_are_saved_on_a_store_that_a_guest_has_filled() {
    let device = LoopDevice::blank(16 << 20, 512);
    for mount in [Mount::tmpfs("1M"), Mount::ext4(&device)] {
        let state = mount.path("state.json");
        let mut host =
            Host::start(&format!("--state {} --blk socket=a.sock,null=1M", state.display()));
        gangway_rig::wait_until("it has reserved room", || {
            mount.path("state.json~").exists() && state.exists()
        });
        let mut fillers = vec![mount.fill()];
        for (verb, arguments) in [
            ("add", "blk socket=b.sock,null=1M"),
            ("add", "blk socket=c.sock,null=1M"),
            ("set", "a iops=5"),
            ("remove", "--force b"),
        ] {
            host.control(verb, arguments);
            // Whatever the daemon lets go of is taken at once.
            fillers.push(mount.fill());
        }
        host.process.kill();
        host.start_again();
        assert_eq!(states(&host), "a waiting, c waiting");
        assert_eq!(listed(&host, "a")["keys"]["iops"], "5");
    }
}

#[test]
fn a_limit_or_a_removal_that_cannot_be_saved_holds_and_is_saved_later() {
    let directory = scratch();
    fs::create_dir(directory.path().join("lib")).unwrap();
    let mut host = Host::start_in(directory, "--state lib/state.json --blk socket=a.sock,null=1M");
    host.control("add", "blk socket=b.sock,null=1M");
    fs::rename(host.path("lib"), host.path("away")).unwrap();
    assert_daemon_refuses(&host, "set", "a iops=5", "a is changed, but a restart undoes that");
    assert_daemon_refuses(&host, "remove", "b", "b is removed, but a restart undoes that");
    assert!(!host.path("b.sock").exists());

    fs::rename(host.path("away"), host.path("lib")).unwrap();
    host.wait_for_log("up to date again");
    host.process.kill();
    host.start_again();
    assert!(states(&host) == "a waiting" && listed(&host, "a")["keys"]["iops"] == "5");
}
