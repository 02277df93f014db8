//! Debian's Linux on an overlay, which is copied and moved under it.

use gangway_rig::{Firmware, Guest, GuestConfig, make_boot_disk, wait_until};

use crate::support::*;

const MOUNT: &str = "mkdir /data; mount /dev/vdb /data";

#[test]
fn it_boots_from_an_overlay_and_its_database_and_fio_survive_a_snapshot_and_a_move() {
    let directory = scratch();
    make_boot_disk(&directory.path().join("boot.img"));
    make_overlay(directory.path(), "boot.img", "");
    qemu_img(directory.path(), "create -f qcow2 data 128M");
    let host = Host::start_in(
        directory,
        &format!("--blk socket=boot.sock,{OVERLAY} --blk socket=data.sock,path=data,format=qcow2"),
    );
    let disks = &["boot.sock", "data.sock"];
    let config = GuestConfig { disks, firmware: Some(Firmware::SeaBios), ..GuestConfig::BARE };
    let mut guest = Guest::boot(host.directory.path(), config);
    guest.run(&format!(
        "/sbin/mke2fs -q -t ext4 /dev/vdb; {MOUNT}; sqlite3 /data/db 'create table t(body, hash); \
         insert into t(body) select randomblob(3000) from generate_series(1, 1000); update t set hash = sha3(body)'"
    ));
    let flushes = host.counter("data", "flushes");
    guest.run("yes 'update t set rowid = -rowid where rowid % 7 = 0;' | sqlite3 /data/db >/dev/null 2>&1 &");
    wait_until("the guest commits", || host.counter("data", "flushes") > flushes + 20);
    host.control("snapshot", "data backup");
    guest.run("killall sqlite3");

    let writes = host.counter("boot", "writes");
    std::thread::scope(|scope| {
        scope.spawn(|| guest.verify_disk("vda", 16));
        wait_until("fio writes", || host.counter("boot", "writes") > writes);
        host.control("move", "boot moved");
    });
    drop(guest);
    assert_sound(&host.path("moved"), true);

    host.control("add", "blk socket=restored.sock,path=backup,format=qcow2");
    let config = GuestConfig { disks: &["boot.sock", "restored.sock"], ..GuestConfig::BARE };
    let mut guest = Guest::boot(host.directory.path(), config);
    guest.reverify_disk("vda", 16);
    let checks = "pragma integrity_check; select count(*) from t where hash = sha3(body)";
    assert_eq!(guest.run(&format!("{MOUNT}; sqlite3 /data/db '{checks}' | xargs")), "ok 1000");
    guest.run("umount /data; e2fsck -fn /dev/vdb");
    assert_no_faults(&host);
}
