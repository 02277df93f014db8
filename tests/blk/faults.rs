//! Stores that fail, stall, fill up and transfer short.

use std::fs::{self, File};
use std::path::Path;

use fuser::Errno;
use gangway_rig::{BlkClient, BlkRequest, random_bytes};
use rustix::fs::{Advice, FallocateFlags};
use virtio_bindings::virtio_blk::*;

use super::libblkio::exercise;
use super::{each_engine, serve};
use crate::support::*;

#[test]
fn short_transfers_are_continued() {
    for (direct, max_len) in [("off", 100), ("on", 100), ("on", 5000), ("on", 4096)] {
        let store = FakeStore::new(image());
        let host = serve(&store.path(), &format!(",direct={direct}"));
        store.contents().max_len = Some(max_len);
        let (mut disk, mut model) = (Disk::connect(&host, "disk.sock"), image());
        for misalignment in [0, 1] {
            disk.align_data(misalignment);
            let bytes = random_bytes(misalignment.into(), 20 * 512);
            assert_eq!(disk.write(3, &bytes), OK);
            model[3 * 512..23 * 512].copy_from_slice(&bytes);
            let wrong = store.contents().bytes.iter().zip(&model).position(|(a, b)| a != b);
            assert_eq!(wrong, None, "direct={direct}, {max_len} at a time, {misalignment}");
            assert!(disk.read(0, 32 * 512).unwrap() == model[..32 * 512]);
        }
    }
}

#[test]
fn a_store_with_no_offloads_keeps_its_data() {
    let store = FakeStore::new(image());
    exercise(&serve(&store.path(), ""), &store.path());
}

#[test]
fn a_failed_call_fails_only_its_request() {
    let store = FakeStore::new(image());
    let host = serve(&store.path(), "");
    let mut disk = Disk::connect(&host, "disk.sock");
    for fault in [Errno::EIO, Errno::ENOSPC, Errno::EINVAL] {
        store.contents().fault = Some(fault);
        assert_eq!(disk.write(0, &[1; 512]), IO_ERROR);
        store.contents().fault = Some(fault);
        assert_eq!(disk.read(0, 512), Err(IO_ERROR));
        store.contents().fault = Some(fault);
        assert_eq!(disk.erase(VIRTIO_BLK_T_WRITE_ZEROES, 0, 8, 0), IO_ERROR);
        disk.assert_works();
        assert_eq!(disk.flush(), OK);
    }
    host.wait_for_log("cannot write 512 bytes at 0: No space left");

    store.contents().max_len = Some(0);
    assert_eq!(disk.write(0, &[1; 512]), IO_ERROR, "a call that makes no progress is the last");
}

#[test]
fn a_full_disk_fails_the_write_that_does_not_fit() {
    let device = LoopDevice::blank(16 << 20, 512);
    let mounts = [Mount::tmpfs("2M"), Mount::ext4(&device)];
    for (mount, direct) in [(&mounts[0], "off"), (&mounts[1], "on"), (&mounts[1], "off")] {
        let path = mount.add("sparse.img", &[]);
        File::create(&path).unwrap().set_len(64 << 20).unwrap();
        let host = serve(&path, &format!(",direct={direct}"));
        let mut disk = Disk::connect(&host, "disk.sock");
        let bytes = random_bytes(1, 768 << 10);
        let sector = |number: u64| number * bytes.len() as u64 / 512;
        let fitting =
            (0..64).take_while(|&number| disk.write(sector(number), &bytes) == OK).count();
        assert!((1..64).contains(&fitting));
        let stored = fs::read(&path).unwrap();
        assert!(stored.len() == 64 << 20 && stored.starts_with(&bytes.repeat(fitting)));
        host.wait_for_log("No space left");

        assert_eq!(disk.erase(VIRTIO_BLK_T_DISCARD, 0, 64 << 11, 0), OK);
        disk.assert_works();
    }
}

/// Floods `slow` while its store hangs, and checks that another disk on its poller goes on.
fn assert_harms_nobody(store: &FakeStore, slow: &Path, direct: &str) {
    const SLOTS: usize = 320;
    let neighbour = " --blk socket=healthy.sock,path=disk.img";
    let host = serve(slow, &format!(",direct={direct}{neighbour}"));
    let mut healthy = Disk::connect(&host, "healthy.sock");
    let mut client = BlkClient::connect(&host.path("disk.sock"), 4, SLOTS, 4096);
    rustix::fs::fadvise(File::open(slow).unwrap(), 0, None, Advice::DontNeed).unwrap();

    let (stall, mut done) = (store.stall(), Vec::new());
    for slot in 0..SLOTS {
        // With gaps, so that the kernel cannot merge them.
        let (offset, parts) = (slot as u64 * 6 * 4096, std::slice::from_ref(&(0..4096)));
        let request = match slot % 21 {
            20 => BlkRequest::Flush,
            0..5 => BlkRequest::Write { offset, parts },
            _ => BlkRequest::Read { offset, parts },
        };
        client.submit(slot, &request);
        client.poll(&mut done);
        healthy.assert_works();
    }
    stall.wait_for_a_call();
    assert_eq!(healthy.flush(), OK);
    assert!(done.len() < SLOTS / 2, "{} requests got past the stall", done.len());

    drop(stall);
    done.extend(client.wait());
    assert!(done.len() == SLOTS && done.iter().all(|(_, errno)| *errno == 0));
}

#[test]
fn a_hung_store_holds_up_only_its_own_disk() {
    let store = FakeStore::new(vec![0; 32 << 20]);
    let each_mode = |slow: &Path| {
        ["on", "off"].into_iter().for_each(|direct| assert_harms_nobody(&store, slow, direct));
    };
    each_mode(&store.path());
    let device = LoopDevice::new(&store.path(), 512);
    each_mode(&device.0);
    each_mode(&Mount::ext4(&device).add("disk.img", &image()));
}

#[test]
fn a_hole_in_guest_memory_does_no_harm() {
    each_engine(|host| {
        let mut disk = Disk::connect(host, "disk.sock");
        disk.align_data(0);
        let offset = disk.data.address - disk.memory.describe().guest_phys_addr;
        let punch = |disk: &Disk| {
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(disk.memory.file(), mode, offset, 1 << 20).unwrap();
            assert_eq!(read(&disk.memory, disk.data.address, 8), [0; 8]);
        };
        for seed in 0..3 {
            let bytes = random_bytes(seed, 1 << 20);
            assert_eq!(disk.write(0, &bytes), OK);
            assert!(fs::read(host.path("disk.img")).unwrap().starts_with(&bytes));
            punch(&disk);
            assert!(disk.read(0, 1 << 20).unwrap() == bytes);
            punch(&disk);
        }
    });
}

#[test]
fn a_ban_on_io_uring_is_reported_with_its_setting() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    // The sysctl gives the same error, but would reach the whole machine.
    let (rules, refusal) = ([(libc::SYS_io_uring_setup, vec![])], libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        rules.into(),
        SeccompAction::Allow,
        SeccompAction::Errno(refusal),
        architecture,
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    assert_refused(scratch().path(), "serve --blk socket=a,null=1G", "kernel.io_uring_disabled");
}
