//! Direct I/O on stores whose blocks are larger than a guest's sectors.

use std::fs;

use gangway_rig::{BlkClient, BlkRequest, random_bytes};
use virtio_bindings::virtio_blk::*;

use super::libblkio::{exercise, is_open_direct};
use super::serve;
use crate::support::*;

#[test]
fn the_guest_keeps_its_sector_size_and_learns_that_of_the_store() {
    for (store_len, keys, block_len, exponent) in [
        (512, "", 512u32, 0),
        (4096, "", 512, 3),
        (4096, ",block-size=4K", 4096, 0),
        (512, ",block-size=4K", 4096, 0),
    ] {
        let device = LoopDevice::blank(1 << 20, store_len);
        let host = serve(&device.0, keys);
        let config = Disk::connect(&host, "disk.sock").connection.config(28).unwrap();
        assert_eq!(config[20..24], block_len.to_le_bytes());
        assert_eq!(config[24..28], [exponent, 0, 1 << exponent, 0]);
    }
}

#[test]
fn writes_that_share_a_block_lose_nothing_of_each_other() {
    const SLOTS: usize = 33;
    let device = LoopDevice::blank(1 << 20, 4096);
    let host = serve(&device.0, &two_pollers());
    let mut client = BlkClient::connect(&host.path("disk.sock"), 4, SLOTS, 16384);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        // The last slot writes four whole blocks, beside some of their sectors' own writes.
        let mut slots: Vec<usize> =
            (0..SLOTS).filter(|_| round % 2 == 0 || random.bool()).collect();
        slots.retain(|&slot| slot != SLOTS - 1);
        slots.extend((round % 2 == 1).then_some(SLOTS - 1));
        random.shuffle(&mut slots);
        let mut allowed = vec![Vec::new(); SLOTS - 1];
        for &slot in &slots {
            let sectors = if slot == SLOTS - 1 { 0..SLOTS - 1 } else { slot..slot + 1 };
            let (offset, len) = (512 * sectors.start as u64, 512 * sectors.len());
            let is_zeroing = random.u8(..4) == 0;
            let byte = if is_zeroing { 0 } else { random.u8(1..) };
            client.buffer(slot).fill(byte);
            sectors.for_each(|sector| allowed[sector].push(byte));
            let request = match is_zeroing {
                true => BlkRequest::WriteZeroes { offset, len: len as u64, unmap: false },
                false => BlkRequest::Write { offset, parts: &[0..len / 2, len / 2..len] },
            };
            client.submit(slot, &request);
        }
        assert!(client.wait().iter().all(|(_, errno)| *errno == 0));
        client.submit(0, &BlkRequest::Read { offset: 0, parts: std::slice::from_ref(&(0..16384)) });
        assert_eq!(client.wait(), [(0, 0)]);
        for (sector, allowed) in client.buffer(0).chunks(512).zip(allowed) {
            assert!(allowed.iter().any(|&byte| sector == [byte; 512]), "round {round}");
        }
    }
}

#[test]
fn a_file_on_such_a_store_keeps_its_data() {
    let device = LoopDevice::blank(64 << 20, 4096);
    let mount = Mount::ext4(&device);
    let path = mount.add("disk.img", &image());
    exercise(&serve(&path, ""), &path);
}

#[test]
fn an_image_that_ends_inside_a_block_is_served_to_its_end_and_does_not_grow() {
    let device = LoopDevice::blank(16 << 20, 4096);
    let mount = Mount::ext4(&device);
    let mut model = random_bytes(1, 19 * 512);
    let path = mount.add("disk.img", &model);
    let host = serve(&path, "");
    assert!(is_open_direct(&host, &path));
    let mut disk = Disk::connect(&host, "disk.sock");
    for (seed, first) in (2..).zip([18, 16, 15, 3, 0]) {
        let tail = first as usize * 512..;
        assert_eq!(disk.erase(VIRTIO_BLK_T_WRITE_ZEROES, first, 19 - first as u32, 1), OK);
        model[tail.clone()].fill(0);
        assert!(fs::read(&path).unwrap() == model);
        let bytes = random_bytes(seed, model[tail.clone()].len());
        assert_eq!(disk.write(first, &bytes), OK);
        model[tail].copy_from_slice(&bytes);
        assert!(fs::read(&path).unwrap() == model);
        assert!(disk.read(0, 19 * 512).unwrap() == model);
    }
}
