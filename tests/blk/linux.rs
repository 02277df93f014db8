//! Disks under firmware and Debian's Linux.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use gangway_rig::{Firmware, Guest, GuestConfig, make_boot_disk};

use super::serve;
use crate::support::*;

const DISK: GuestConfig = GuestConfig { disks: &["disk.sock"], ..GuestConfig::BARE };

fn boot_from_disk(firmware: Firmware) {
    let directory = scratch();
    make_boot_disk(&directory.path().join("boot.img"));
    let host = Host::start_in(
        directory,
        "--blk socket=boot.sock,path=boot.img --blk socket=disk.sock,path=disk.img",
    );
    let config =
        GuestConfig { disks: &["boot.sock", "disk.sock"], firmware: Some(firmware), ..DISK };
    let mut guest = Guest::boot(host.directory.path(), config);
    let is_efi = guest.run("test -d /sys/firmware/efi && echo yes || echo no") == "yes";
    assert_eq!(is_efi, firmware == Firmware::Ovmf);
    assert!(host.counter("boot", "read_bytes") > 10 << 20, "the kernel came from the disk");
    guest.verify_disk("vda", 8);
    guest.verify_disk("vdb", 8);
    assert_no_faults(&host);
}

#[test]
fn seabios_boots_from_a_disk() {
    boot_from_disk(Firmware::SeaBios);
}

#[test]
fn ovmf_boots_from_a_disk() {
    boot_from_disk(Firmware::Ovmf);
}

#[test]
fn sqlite_on_ext4_on_luks_is_sound_after_a_power_cut() {
    const KEY: &str = "printf secret >/tmp/key; modprobe -a dm-crypt aesni-intel algif_skcipher";
    const OPEN: &str = "cryptsetup open --allow-discards --key-file /tmp/key /dev/vda data";
    const MOUNT: &str = "mkdir /data; mount -o discard /dev/mapper/data /data";
    // With 512-byte sectors on blocks of 4 KiB, the aligned copy has work too.
    let device = LoopDevice::blank(128 << 20, 4096);
    let host = serve(&device.0, &two_pollers());
    let mut guest = Guest::boot(host.directory.path(), DISK);
    guest.run(&format!(
        "{KEY}; cryptsetup luksFormat -q --type luks2 --sector-size 512 --pbkdf pbkdf2 \
         --pbkdf-force-iterations 1000 /dev/vda /tmp/key; {OPEN}; \
         /sbin/mke2fs -q -t ext4 -b 1024 /dev/mapper/data; {MOUNT}"
    ));
    guest.run(
        "sqlite3 /data/db 'create table t(body, hash); create index i on t(hash)'; \
         add='insert into t(body) select randomblob(3000) from generate_series(1, 50); \
              update t set hash = sha3(body) where hash is null;'; \
         for round in $(seq 60); do echo \"$add\"; done | sqlite3 /data/db; \
         sqlite3 /data/db 'delete from t where rowid % 3 = 0; vacuum'; fstrim /data",
    );
    // The guest dies in the middle of transactions that change no row's meaning.
    let flushes = host.counter("disk", "flushes");
    guest.qemu.say("yes 'update t set rowid = -rowid where rowid % 7 = 0;' | sqlite3 /data/db");
    gangway_rig::wait_until("the guest commits", || host.counter("disk", "flushes") > flushes + 30);
    drop(guest);

    let mut guest = Guest::boot(host.directory.path(), DISK);
    guest.run(&format!("{KEY}; {OPEN}; {MOUNT}"));
    let checks = "pragma integrity_check; select count(*) from t where hash = sha3(body)";
    assert_eq!(guest.run(&format!("sqlite3 /data/db '{checks}' | xargs")), "ok 2000");
    guest.run("umount /data; e2fsck -fn /dev/mapper/data");
    assert!(host.counter("disk", "discards") > 0);
    assert_eq!(host.counter("disk", "errors"), 0);
}

#[test]
fn linux_uses_the_features_and_follows_a_resize() {
    let host = Host::start(
        "--blk socket=disk.sock,path=disk.img \
         --blk socket=b.sock,null=1G,block-size=4K,readonly=on",
    );
    let config = GuestConfig { disks: &["disk.sock", "b.sock"], ..DISK };
    let mut guest = Guest::boot(host.directory.path(), config);
    assert_eq!(guest.run("cd /sys/block/vdb; cat ro queue/logical_block_size | xargs"), "1 4096");
    guest.run("blkdiscard /dev/vda");
    assert!(host.path("disk.img").metadata().unwrap().blocks() < 64);

    for (mode, syncs) in [("write through", 8), ("write back", 0)] {
        guest.run(&format!("echo {mode} >/sys/block/vda/cache_type"));
        let before = host.counter("disk", "syncs");
        guest.run("dd if=/dev/zero of=/dev/vda bs=4096 count=8 oflag=direct");
        assert_eq!(host.counter("disk", "syncs") - before, syncs, "{mode}");
    }

    assert!(host.control("resize", "disk 32M").ends_with("its VMM has been told"));
    guest.run("until [ $(cat /sys/block/vda/size) = 65536 ]; do sleep 0.1; done");
    guest.verify_disk("vda", 32);
    assert_no_faults(&host);
}

#[test]
fn after_a_restart_linux_learns_the_size_and_keeps_its_cache_off() {
    const DEVICE: &str = "--blk socket=disk.sock,path=disk.img";
    let mut host = Host::start(DEVICE);
    let mut guest = Guest::boot(host.directory.path(), DISK);
    guest.run("echo write through >/sys/block/vda/cache_type");

    assert!(host.process.terminate().success());
    File::options().write(true).open(host.path("disk.img")).unwrap().set_len(32 << 20).unwrap();
    *host = gangway_rig::Daemon::start(BINARY.as_ref(), host.directory.path(), DEVICE);
    guest.run("until [ $(cat /sys/block/vda/size) = 65536 ]; do sleep 0.1; done");
    guest.run("dd if=/dev/zero of=/dev/vda bs=4096 count=8 oflag=direct");
    assert_eq!(host.counter("disk", "syncs"), 8);
    assert_eq!(guest.run("cat /sys/block/vda/cache_type"), "write through");
}
