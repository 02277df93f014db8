//! File systems, databases and swap on a sealed disk.

use super::*;

const MOUNT: &str = "mkdir -p /mnt; mount -t ext4 /dev/gangway/data /mnt";

#[test]
fn ext4_with_fio_and_sqlite_survives_killed_guests_and_memory_pressure() {
    let lab = Lab::new();
    let (_witness, mut guest) = (lab.start_witness(), lab.boot(2, GuestConfig::BARE));
    let give_key = format(&mut guest, &format!("--witness {}", lab.witness_address));
    let fio = "fio --name=check --filename=/mnt/file --size=24M --rw=randwrite --bsrange=4k-256k \
               --end_fsync=1 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output-format=terse";
    guest.run(&format!(
        "{OPEN}; /sbin/mke2fs -q -t ext4 {DEVICE}; {MOUNT}; sqlite3 /mnt/db 'create table t(x)'"
    ));
    // That leaves less than fio dirties, so memory comes free only through the server.
    guest.run(
        "mkdir /hog; mount -t ramfs hog /hog; \
         dd if=/dev/zero of=/hog/all bs=1M count=$(awk '/MemAvailable/ { print int($2 / 1024) - 60 }' /proc/meminfo)",
    );
    guest.run(&format!(
        "dd if=/dev/zero of=/mnt/big bs=1M count=64; rm /mnt/big; {fio}; rm /hog/all"
    ));
    assert_fails(&mut guest, CLOSE, "unmount it first");

    for _ in 0..2 {
        guest.run(
            "(while :; do dd if=/dev/zero of=/mnt/noise bs=1M count=4 conv=fsync; done) >/dev/null 2>&1 & \
             (while sqlite3 /mnt/db 'pragma synchronous=extra; insert into t values(randomblob(9000)); select count(*) from t'; \
              do :; done) >/tmp/counts 2>&1 &",
        );
        let committed: u64 = guest
            .run("until test $(cat /tmp/counts 2>/dev/null | wc -l) -ge 5; do sleep 0.1; done; tail -n 1 /tmp/counts")
            .parse()
            .unwrap();
        guest.qemu.kill();
        guest = lab.boot(2, GuestConfig::BARE);
        guest
            .run(&format!("{give_key}; gangway-guest disk verify /dev/vdb --key /tmp/key; {OPEN}"));
        guest.run(&format!("{MOUNT}; umount /mnt; /sbin/e2fsck -fn {DEVICE}; {MOUNT}"));
        let check = format!(
            "sqlite3 /mnt/db 'pragma integrity_check; select count(*) >= {committed} from t'"
        );
        assert_eq!(guest.run(&check), "ok\n1");
    }
    guest.run(&format!(
        "{fio} --verify_only; fstrim /mnt; umount /mnt; /sbin/e2fsck -fn {DEVICE}; {CLOSE}"
    ));
}

#[test]
fn a_scratch_disk_shows_the_host_no_plaintext_and_keeps_nothing() {
    const SECRET: &str = "what-the-host-must-not-see";
    let lab = Lab::new();
    let mut guest = lab.boot(2, GuestConfig { parameters: "memblock=debug", ..GuestConfig::BARE });
    let open = "gangway-guest disk open /dev/vdb data --scratch";
    guest.run("mv /lib/modules /lib/hidden");
    assert_fails(&mut guest, open, "CONFIG_BLK_DEV_UBLK");
    guest.run(&format!("mv /lib/hidden /lib/modules; {open}"));
    assert_fails(&mut guest, open, "the name data is taken");
    assert_fails(&mut guest, &open.replace("data", "other"), "already open");

    let bounds = guest.run(
        r"dmesg | grep -A 1 '67108864 bytes.*swiotlb' | sed -n 's/.*reserve: .0x\(.*\)-0x\([0-9a-f]*\).*/\1 \2/p'",
    );
    let bounds: Vec<_> =
        bounds.split(' ').map(|it| usize::from_str_radix(it, 16).unwrap()).collect();
    let memory = SharedMemory::of(&guest);
    let is_shown = || memory.find_in(bounds[0]..bounds[1], SECRET.as_bytes()).is_some();
    guest.run(&format!("(yes {SECRET} || :) | head -c 8388608 >/tmp/secret"));
    let copy = |device| format!("dd if=/tmp/secret of={device} bs=1M conv=fsync");
    let read = format!("dd if={DEVICE} bs=1M count=8 iflag=direct | cmp - /tmp/secret");
    meanwhile(|| assert!(!is_shown()), || guest.run(&format!("{}; {read}; {read}", copy(DEVICE))));
    assert!(!is_shown() && memchr::memmem::find(&lab.store(), SECRET.as_bytes()).is_none());

    guest.run(&format!("blkdiscard -o 4096 -l 4096 {DEVICE}"));
    assert_eq!(guest.run(&get(DEVICE, 1)), "");
    guest.run("kill -9 $(pidof gangway-guest); until gangway-guest disk status | grep 'has died'; do sleep 0.1; done");
    guest.run(&format!("{CLOSE}; until {open}; do sleep 0.1; done"));
    assert_eq!(guest.run(&get(DEVICE, 0)), "");
    guest.run(&format!("{CLOSE}; test ! -e {DEVICE}; {}", copy("/dev/vdb")));
    assert!(is_shown(), "the scan finds nothing even without a sealed disk");
}

#[test]
fn a_disk_of_a_tebibyte_takes_less_than_256_mib() {
    let directory = scratch();
    pack_tool(directory.path());
    let host = Host::start_in(directory, &format!("{TOOL_DISK} --blk socket=null.sock,null=1150G"));
    let disks = &["tool.sock", "null.sock"];
    let mut guest = Guest::boot(host.directory.path(), GuestConfig { disks, ..GuestConfig::BARE });
    unpack_tool(&mut guest);
    guest.run("gangway-guest disk open /dev/vdb data --scratch --force");
    let mut number = |line: &str| guest.run(line).parse::<u64>().unwrap();
    assert!(number(&format!("blockdev --getsize64 {DEVICE}")) >= 1 << 40);
    // All of it is locked from the start, but for the changes since a checkpoint.
    let (kib, changes) =
        (number("awk '/VmRSS/ { print $2 }' /proc/$(pidof gangway-guest)/status"), 12 << 10);
    println!("{kib} KiB");
    assert!((160 << 10..256 << 10).contains(&(kib + changes)));
}
