//! `gangway snapshot`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gangway_rig::wait_until;

use super::{await_end, start_copy};
use crate::support::*;

/// The sector of the write with this number, and its bytes.
fn nth_write(number: u64) -> (u64, Vec<u8>) {
    let sector = fastrand::Rng::with_seed(number).u64(..IMAGE_LEN as u64 / 512 - 3);
    (sector, [*b"a write ", number.to_le_bytes()].as_flattened().repeat(96))
}

/// The number of the last write in a snapshot, which must have all earlier ones and no later.
#[track_caller]
fn moment_of(snapshot: &[u8]) -> u64 {
    let number =
        |sector: &[u8]| Some(u64::from_le_bytes(*sector.strip_prefix(b"a write ")?.first_chunk()?));
    let (last, mut expected) = (snapshot.chunks(512).filter_map(number).max().unwrap(), image());
    for (sector, bytes) in (0..=last).map(nth_write) {
        expected[512 * sector as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    assert!(snapshot == expected, "it is of no one moment");
    last
}

/// Runs `work` while each write goes to the disks `a` and `b` in turn. Returns how many there were.
fn under_load(host: &Host, work: impl FnOnce()) -> u64 {
    let (is_done, count) = (AtomicBool::new(false), AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut disks = ["a.sock", "b.sock"].map(|socket| Disk::connect(host, socket));
            while !is_done.load(Relaxed) {
                let (sector, bytes) = nth_write(count.load(Relaxed));
                disks.iter_mut().for_each(|disk| assert_eq!(disk.write(sector, &bytes), OK));
                count.fetch_add(1, Relaxed);
            }
        });
        wait_until("the guest writes", || count.load(Relaxed) > 20);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
    count.into_inner()
}

#[test]
fn a_block_device_and_an_overlay_are_taken_at_one_moment_while_their_guest_writes() {
    let directory = scratch();
    make_overlay(directory.path(), "disk.img", "");
    let device = LoopDevice::new(&directory.path().join("disk.img"), 4096);
    let host = Host::start_in(
        directory,
        &format!(
            "--blk socket=a.sock,path={},bandwidth=8M --blk socket=b.sock,{OVERLAY},bandwidth=8M{}",
            device.0.display(),
            two_pollers()
        ),
    );
    let writes = under_load(&host, || _ = host.control("snapshot", "a a.copy b b.copy"));
    assert_sound(&host.path("b.copy"), true);
    assert!(!qemu_img(&host.path("."), "info -f qcow2 b.copy").contains("backing"));
    let [a, b] = ["a.copy", "b.copy"].map(|name| moment_of(&contents(&host.path(name))));
    assert!((a == b || a == b + 1) && writes > a + 10, "{a} {b} {writes}");
    assert_eq!(moment_of(&contents(&host.path("top.qcow2"))), writes - 1);
}

#[test]
fn a_store_that_has_reflinks_copies_nothing() {
    let device = LoopDevice::blank(400 << 20, 512);
    let store = Mount::xfs(&device);
    let directory = scratch_in(store.path("").to_str().unwrap());
    qemu_img(directory.path(), "convert -O qcow2 disk.img top");
    let host = Host::start_in(
        directory,
        "--blk socket=a.sock,path=disk.img --blk socket=b.sock,path=top,format=qcow2",
    );
    under_load(&host, || {
        for (line, is_reflink) in
            [("a a.copy b b.copy", true), ("a a.again b b.again --no-reflink", false)]
        {
            assert_eq!(answer(&host, "snapshot", line)["files"][1]["reflink"], is_reflink);
        }
    });
    assert_sound(&host.path("b.copy"), true);
    for end in ["copy", "again"] {
        let [a, b] =
            ["a", "b"].map(|name| moment_of(&contents(&host.path(&format!("{name}.{end}")))));
        assert!(a == b || a == b + 1, "{a} {b}");
    }
}

#[test]
fn holes_stay_holes_and_the_copy_is_its_tenants_work() {
    let directory = scratch();
    fs::File::options()
        .write(true)
        .open(directory.path().join("disk.img"))
        .unwrap()
        .set_len((1 << 40) + 512)
        .unwrap();
    qemu_img(directory.path(), "create -f qcow2 -b disk.img -F raw top");
    let host = Host::start_in(
        directory,
        "--blk socket=a.sock,path=disk.img,readonly=on --blk socket=b.sock,path=top,format=qcow2,backing=.",
    );
    host.control("snapshot", "a a.copy b b.copy");
    for (name, format) in [("a", "raw"), ("b", "qcow2")] {
        assert!(host.path(&format!("{name}.copy")).metadata().unwrap().blocks() < 20_000);
        qemu_img(&host.path("."), &format!("compare -f raw -F {format} disk.img {name}.copy"));
        assert!(host.counter(name, "poller_nanos") > 500_000);
    }
}

#[test]
fn one_that_fails_or_is_interrupted_leaves_no_file_and_the_guest_goes_on() {
    let mut host =
        Host::start("--blk socket=a.sock,path=disk.img,bandwidth=1M --blk socket=b.sock,null=1M");
    let (small, mut disk) = (Mount::tmpfs("1M"), Disk::connect(&host, "a.sock"));
    let is_left = |host: &Host| ["copy", "copy.partial"].map(|name| host.path(name).exists());
    for (line, cause) in [
        ("a disk.img".into(), "it exists"),
        ("a copy b other".into(), "it has no image"),
        ("a copy a other".into(), "being copied"),
        (format!("a {}", small.path("copy").display()), "No space left"),
    ] {
        assert_daemon_refuses(&host, "snapshot", &line, cause);
        assert_eq!(
            (is_left(&host), fs::read_dir(small.path("")).unwrap().count()),
            ([false; 2], 0)
        );
    }

    let client = start_copy(&host, "a", "snapshot a copy");
    assert!(host.control("list", "a").contains("%, "));
    assert_daemon_refuses(&host, "resize", "a +1M", "being copied");
    host.control("cancel", "a");
    assert!(await_end(client).contains("cancelled") && is_left(&host) == [false; 2]);
    drop(start_copy(&host, "a", "snapshot a copy"));
    wait_until("the copy follows its client", || is_left(&host) == [false; 2]);
    disk.assert_works();

    let _client = start_copy(&host, "a", "snapshot a copy");
    host.process.kill();
    assert_eq!(is_left(&host), [false, true]);
    host.start_again();
    host.control("set", "a --unset bandwidth");
    host.control("snapshot", "a copy");
    assert_eq!(is_left(&host), [true, false]);
}

#[test]
fn a_target_that_hangs_is_given_up_for_the_guests_sake() {
    let device = LoopDevice::blank(64 << 20, 512);
    let store = Mount::ext4(&device);
    let host = Host::start("--blk socket=a.sock,path=disk.img,bandwidth=1M");
    let client = start_copy(&host, "a", &format!("snapshot a {}", store.path("copy").display()));
    let frozen = store.freeze();
    assert_eq!(Disk::connect(&host, "a.sock").write(IMAGE_LEN as u64 / 512 - 1, &[1; 512]), OK);
    assert!(await_end(client).contains("kept the guest waiting"));
    drop(frozen);
    wait_until("nothing is left", || !store.path("copy.partial").exists());
    assert!(!store.path("copy").exists());
}
