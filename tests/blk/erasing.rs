//! Discard and write-zeroes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use virtio_bindings::virtio_blk::*;

use super::{SECTORS, each_engine, serve};
use crate::support::*;

const DISCARD: u32 = VIRTIO_BLK_T_DISCARD;
const ZEROES: u32 = VIRTIO_BLK_T_WRITE_ZEROES;
const UNMAP: u32 = VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP;

fn allocated_mib(file: &Path) -> u64 {
    (file.metadata().unwrap().blocks() + 1024) / 2048
}

/// Erases a little over 2 MiB in each way, with ragged edges. `file` is what holds the data.
fn assert_erases(host: &Host, file: &Path) {
    let (mut disk, mut model) = (Disk::connect(host, "disk.sock"), image());
    for (first, kind, flags, left) in
        [(3, ZEROES, 0, 8), (5003, ZEROES, UNMAP, 6), (10_003, DISCARD, 0, 4)]
    {
        assert_eq!(disk.erase(kind, first, 4111, flags), OK);
        assert_eq!(disk.flush(), OK);
        assert_eq!(allocated_mib(file), left);
        let range = first as usize * 512..(first as usize + 4111) * 512;
        let contents = disk.read(0, IMAGE_LEN as u32).unwrap();
        match kind {
            ZEROES => model[range].fill(0),
            _ => model[range.clone()].copy_from_slice(&contents[range]),
        }
        assert!(contents == model && fs::read(file).unwrap() == model);
    }
    host.wait_for_counter("disk", "write_zeroes", 2);
    host.wait_for_counter("disk", "discards", 1);
}

#[test]
fn files_are_zeroed_and_give_space_back_only_when_asked() {
    each_engine(|host| assert_erases(host, &host.path("disk.img")));
}

#[test]
fn block_devices_are_zeroed_and_give_space_back_only_when_asked() {
    for (sector_len, keys) in [(512, ""), (4096, ""), (4096, ",direct=off")] {
        let backing = scratch();
        let file = backing.path().join("disk.img");
        let device = LoopDevice::new(&file, sector_len);
        assert_erases(&serve(&device.0, keys), &file);
    }
}

#[test]
fn with_discard_off_the_image_keeps_all_its_space() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,discard=off");
    let mut disk = Disk::connect(&host, "disk.sock");
    assert_eq!(disk.erase(DISCARD, 0, 8192, 0), UNSUPPORTED);
    assert_eq!(disk.erase(ZEROES, 0, 8192, UNMAP), OK);
    assert_eq!(disk.read(8191, 512), Ok(vec![0; 512]));
    assert_eq!(allocated_mib(&host.path("disk.img")), 8);
}

#[test]
fn bad_ranges_fail_and_change_nothing() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    let mut disk = Disk::connect(&host, "disk.sock");
    for kind in [DISCARD, ZEROES] {
        for (first, count) in [(SECTORS, 1), (SECTORS - 1, 2), (0, u32::MAX), (u64::MAX, 2)] {
            assert_eq!(disk.erase(kind, first, count, 0), IO_ERROR);
        }
        assert_eq!(disk.erase(kind, 0, 8, 2), UNSUPPORTED);
        assert_eq!(disk.erase(kind, 5, 0, 0), OK);
        for (len, status) in [(15, IO_ERROR), (32, UNSUPPORTED)] {
            assert_eq!(disk.request(kind, 0, &[disk.data.split_at(len).0], &[]).0, status);
        }
    }
    assert_eq!(disk.erase(DISCARD, 0, 8, UNMAP), UNSUPPORTED);
    assert!(fs::read(host.path("disk.img")).unwrap() == image());
}
