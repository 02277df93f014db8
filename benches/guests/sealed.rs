//! A sealed disk against dm-crypt on dm-integrity with its journal, both of 8 GiB, in one stock guest.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gangway_rig::{Guest, GuestConfig, Image};
use gangway_sealed::{BLOCK_LEN, Block, Identity, Store};
use serde_json::{Value, json};

use super::site::{ONE_CPU, Vm, tmpfs};
use crate::Bench;
use crate::disks::sealed::{DISK_BLOCKS, STORE_BLOCKS, aged_disk};
use crate::report::Table;
use crate::rounds::Contender;

/// No tags are written beforehand, which would take an emulated CPU many minutes. It writes in
/// place, so it does not age.
const LUKS: &str = "--cipher aes-gcm-random --integrity aead --key-size 256 --sector-size 4096 --integrity-no-wipe";
/// The database's file system comes first.
const FIO: &str = "fio --name=it --output-format=json --ioengine=libaio --direct=1 --offset=64M --size=7900M --norandommap";
const SCATTERED: &str = "--bs=4k --iodepth=16 --number_ios=4096";
const COMMITS: usize = 50;

struct Side {
    name: &'static str,
    /// The daemon's name for its store.
    store: &'static str,
    device: &'static str,
    /// For a turn of writes. Ours has none, so that each of its turns takes in a checkpoint.
    time_limit: &'static str,
    /// Writes out what it has put off. Those bytes count, but not their time.
    settle: &'static str,
    /// Prints the speed of the cipher that it uses.
    cipher: &'static str,
}

static SIDES: [Side; 2] = [
    Side {
        name: "sealed",
        store: "sealed",
        device: "/dev/gangway/data",
        time_limit: "",
        settle: "true",
        cipher: "probe cipher-speed",
    },
    Side {
        name: "dm-integrity",
        store: "luks",
        device: "/dev/mapper/secret",
        time_limit: "--runtime=6",
        settle: "cryptsetup close secret; echo passphrase | cryptsetup open /dev/vdb secret",
        cipher: "probe cipher-speed --kernel",
    },
];

#[derive(Clone)]
struct ImageFile(Arc<File>);

impl Store for ImageFile {
    fn blocks(&self) -> u64 {
        STORE_BLOCKS
    }

    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()> {
        blocks
            .iter_mut()
            .try_for_each(|(at, it)| self.0.read_exact_at(&mut it.0, *at * BLOCK_LEN as u64))
    }

    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()> {
        blocks.iter().try_for_each(|(at, it)| self.0.write_all_at(&it.0, at * BLOCK_LEN as u64))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the bytes that were moved, and the seconds that it took.
fn fio(guest: &mut Guest, side: &Side, direction: &str, flags: &str) -> [f64; 2] {
    let report = guest.run(&format!("{FIO} --filename={} {flags}", side.device));
    let report: Value = serde_json::from_str(&report).expect("fio prints JSON");
    let figure = |name| report["jobs"][0][direction][name].as_f64().expect("fio gives it");
    [figure("io_bytes"), figure("runtime") / 1e3]
}

pub fn against_dm_integrity(bench: &Bench) -> Vec<Table> {
    let directory = tmpfs();
    let image = |name, blocks| {
        let file = File::create_new(directory.path().join(name)).expect("no room");
        file.set_len(blocks * BLOCK_LEN as u64).expect("no room");
        ImageFile(file.into())
    };
    let identity = Identity { key: [0; 32].into(), id: [0; 16], blocks: DISK_BLOCKS };
    drop((
        aged_disk(image("sealed.img", STORE_BLOCKS), &identity),
        image("luks.img", DISK_BLOCKS * 51 / 50),
    ));
    let disks = "--blk socket=sealed.sock,path=sealed.img --blk socket=luks.sock,path=luks.img";
    let daemon = bench.start_daemon(directory.path(), disks);
    let config = GuestConfig {
        disks: &["sealed.sock", "luks.sock"],
        image: Image::StockWithProbe,
        ..ONE_CPU
    };
    let mut guest = Vm::boot(bench, directory.path(), config).guest;
    guest.stop_counting_bounces();

    let size = DISK_BLOCKS * BLOCK_LEN as u64;
    let key = json!({"version": 1, "mode": "local", "size": size, "id": "0".repeat(32), "key": "0".repeat(64)});
    guest.run(&format!(
        "echo '{key}' | gangway-guest disk open /dev/vda data --key /proc/self/fd/0"
    ));
    guest.run("modprobe -a dm-crypt dm-integrity aesni-intel algif_skcipher algif_aead");
    guest.format_luks("/dev/vdb", LUKS);
    guest.open_luks("/dev/vdb", "");
    let guest = &RefCell::new(guest);
    let race = |units: &[&str], turn: &dyn Fn(&mut Guest, &Side) -> Vec<f64>| {
        let contender = |side: &'static Side| {
            Contender::new(side.name, move || turn(&mut guest.borrow_mut(), side))
        };
        bench.compare(units, &SIDES.each_ref().map(contender))
    };
    let write = |guest: &mut Guest, side: &Side, flags: &str| {
        let (before, seed) = (daemon.counter(side.store, "written_bytes"), fastrand::u32(..));
        let [bytes, seconds] = fio(
            guest,
            side,
            "write",
            &format!("{flags} --io_size=256M --randseed={seed} --end_fsync=1 {}", side.time_limit),
        );
        guest.run(side.settle);
        vec![
            bytes / seconds / 1e6,
            (daemon.counter(side.store, "written_bytes") - before) as f64 / bytes,
        ]
    };

    let mut tables =
        race(&["MB/s, random writes", "bytes written for each, random"], &|guest, side| {
            write(guest, side, "--rw=randwrite --bs=4k --iodepth=16 --fsync=16")
        });
    tables.extend(race(
        &["MB/s, sequential writes", "bytes written for each, sequential"],
        &|guest, side| write(guest, side, "--rw=write --bs=1M --iodepth=4"),
    ));
    for side in &SIDES {
        let (guest, Side { device, settle, .. }) = (&mut guest.borrow_mut(), side);
        fio(guest, side, "write", &format!("--rw=randwrite {SCATTERED}"));
        guest.run(&format!("dd if=/dev/zero of={device} bs=1M count=16 oflag=direct; /sbin/mke2fs -q -t ext4 -b 4096 {device} 16M; {settle}"));
    }
    tables.extend(race(&["MB/s, random reads"], &|guest, side| {
        let [bytes, seconds] = fio(guest, side, "read", &format!("--rw=randread {SCATTERED}"));
        vec![bytes / seconds / 1e6]
    }));
    for Side { store, device, .. } in &SIDES {
        guest.borrow_mut().run(&format!("mkdir /{store}; mount -t ext4 {device} /{store}"));
    }
    tables.extend(race(&["SQLite commits a second"], &|guest, Side { store, .. }| {
        // The shell times a line as a whole.
        let seconds = guest.run(&format!(
            "rm -f /{store}/db*; sqlite3 /{store}/db 'pragma journal_mode=wal; create table t(x)' >/dev/null; \
             (echo .timer on; seq {COMMITS} | sed 's/.*/insert into t values(randomblob(4000));/' | tr -d '\\n') >/tmp/commits; \
             sqlite3 -bail /{store}/db </tmp/commits >/tmp/time; cut -d' ' -f4 /tmp/time"
        ));
        vec![COMMITS as f64 / seconds.parse::<f64>().expect("it is a number")]
    }));
    tables.extend(race(&["MB/s of AES-GCM alone"], &|guest, side| {
        vec![guest.run(side.cipher).parse().expect("it is a number")]
    }));
    tables
}
