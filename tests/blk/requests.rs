//! Block requests, shaped in ways that libblkio and Linux never would.

use std::fs::{self, File};

use gangway_pmd::raw::Buffer;
use gangway_rig::{PATIENCE, random_bytes};
use virtio_bindings::virtio_blk::*;

use super::{SECTORS, each_engine};
use crate::support::*;

#[test]
fn the_configuration_describes_the_disk() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,queues=3,seg-max=30,size-max=64K");
    let config = Disk::connect_with(&host, "disk.sock", &[VIRTIO_BLK_F_SIZE_MAX], 4, 0)
        .connection
        .config(256)
        .unwrap();
    assert_eq!(config[..8], SECTORS.to_le_bytes());
    assert_eq!(config[8..24], *[65536u32, 30, 0, 512].map(u32::to_le_bytes).as_flattened());
    assert_eq!(config[34..36], [3, 0]);
}

#[test]
fn the_serial_is_the_name_unless_it_is_given() {
    let host = Host::start(
        "--blk socket=first.sock,null=1M --blk socket=b.sock,null=1M,serial=12345678901234567890",
    );
    for (socket, serial) in [
        ("first.sock", b"first\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
        ("b.sock", b"12345678901234567890"),
    ] {
        let mut disk = Disk::connect(&host, socket);
        assert_eq!(
            disk.request(VIRTIO_BLK_T_GET_ID, 0, &[], &[disk.data.split_at(20).0]),
            (OK, 21)
        );
        assert_eq!(read(&disk.memory, disk.data.address, 20), serial);
    }
}

#[test]
fn bad_requests_fail_alone_and_change_nothing() {
    each_engine(|host| {
        let mut disk = Disk::connect(host, "disk.sock");
        for (sector, len) in
            [(SECTORS, 512), (SECTORS - 1, 1024), (1 << 55, 512), (u64::MAX, 512), (0, 100)]
        {
            assert_eq!(disk.read(sector, len), Err(IO_ERROR));
            assert_eq!(disk.write(sector, &vec![0; len as usize]), IO_ERROR);
        }
        let sector = [disk.data.split_at(512).0];
        assert_eq!(disk.request(VIRTIO_BLK_T_OUT, 0, &[], &sector).0, IO_ERROR);
        assert_eq!(disk.request(VIRTIO_BLK_T_IN, 0, &sector, &[]).0, IO_ERROR);
        assert_eq!(disk.request(99, 0, &[], &[]).0, UNSUPPORTED);
        assert_eq!(disk.read(SECTORS - 1, 512).unwrap(), image()[IMAGE_LEN - 512..]);
        assert_eq!(disk.read(SECTORS, 0), Ok(Vec::new()));
        assert!(fs::read(host.path("disk.img")).unwrap() == image());
        host.wait_for_counter("disk", "errors", 13);
    });
}

#[test]
fn a_read_only_disk_refuses_writes() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,readonly=on");
    let mut disk = Disk::connect_with(&host, "disk.sock", &[VIRTIO_BLK_F_RO], 4, 0);
    assert_eq!(disk.write(0, &[0; 512]), IO_ERROR);
    for kind in [VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES] {
        assert_eq!(disk.erase(kind, 0, 8, 0), IO_ERROR);
    }
    assert_eq!(disk.flush(), OK);
    assert_eq!(disk.read(0, 512).unwrap(), image()[..512]);
}

#[test]
fn a_null_disk_completes_requests_and_touches_no_data() {
    let host = Host::start("--blk socket=disk.sock,null=1T");
    let mut disk = Disk::connect(&host, "disk.sock");
    assert_eq!(disk.write(1 << 30, &[7; 512]), OK);
    assert_eq!(disk.read(0, 512), Ok(vec![7; 512]));
    assert_eq!(disk.read(1 << 31, 512), Err(IO_ERROR));
}

#[test]
fn the_header_and_the_status_may_share_buffers_with_the_data() {
    each_engine(|host| {
        // With no FLUSH, this also takes the write-through path.
        let mut disk = Disk::connect_with(host, "disk.sock", &[], 4, 0);
        let bytes = random_bytes(2, 1024);
        let mut exchange = |kind, payload: &[u8], input_len| {
            let message = [&read(&disk.memory, disk.header(kind, 4).address, 16), payload].concat();
            let (output, rest) = disk.data.split_at(message.len() as u32);
            let (input, (start, end)) = (rest.split_at(input_len).0, output.split_at(5));
            disk.memory.write(output.address, &message).unwrap();
            disk.memory.write(input.address, &vec![0xff; input_len as usize]).unwrap();
            disk.queue.ring.add(&[start, end], &[input]).unwrap();
            disk.queue.notify().unwrap();
            assert_eq!(disk.queue.wait(PATIENCE).unwrap().unwrap().written, input_len);
            read(&disk.memory, input.address, input_len)
        };
        assert_eq!(exchange(VIRTIO_BLK_T_OUT, &bytes, 1), [OK]);
        assert_eq!(exchange(VIRTIO_BLK_T_IN, &[], 1025), [&bytes[..], &[OK]].concat());
    });
}

#[test]
fn requests_far_beyond_the_advised_limits_are_served() {
    each_engine(|host| {
        let mut disk = Disk::connect(host, "disk.sock");
        let bytes = random_bytes(3, IMAGE_LEN);
        assert_eq!(disk.write(0, &bytes), OK);
        assert!(fs::read(host.path("disk.img")).unwrap() == bytes);

        // 1,024 buffers in reverse order, through an indirect table.
        let [table, status] = [1026 * 16, 1].map(|len| disk.memory.allocate(len).unwrap());
        let pages = (0..1024)
            .rev()
            .map(|page| Buffer { address: disk.data.address + 4096 * page, len: 4096 });
        let header = disk.header(VIRTIO_BLK_T_IN, 0);
        disk.queue
            .ring
            .add_indirect(table, &[header], &pages.chain([status]).collect::<Vec<_>>())
            .unwrap();
        disk.queue.notify().unwrap();
        assert_eq!(disk.queue.wait(PATIENCE).unwrap().unwrap().written, (4 << 20) + 1);
        assert!(
            read(&disk.memory, disk.data.address, 4 << 20)
                .chunks(4096)
                .rev()
                .eq(bytes[..4 << 20].chunks(4096))
        );
    });
}

#[test]
fn the_largest_ring_can_be_filled_at_once() {
    each_engine(|host| {
        let mut disk = Disk::connect_with(host, "disk.sock", DISK_FEATURES, 32768, 0);
        let (mut room, count) = (disk.data, 32768 / 3);
        for _ in 0..count {
            let sector;
            (sector, room) = room.split_at(512);
            disk.submit(VIRTIO_BLK_T_IN, 1, &[], &[sector]);
        }
        (0..count).for_each(|_| assert_eq!(disk.finish().1, 513));
        assert!(
            read(&disk.memory, disk.data.address, count * 512)
                == image()[512..1024].repeat(count as usize)
        );
    });
}

#[test]
fn a_short_read_is_an_error_and_a_flood_of_them_does_not_flood_the_log() {
    each_engine(|host| {
        let mut disk = Disk::connect(host, "disk.sock");
        File::options().write(true).open(host.path("disk.img")).unwrap().set_len(4096).unwrap();
        for _ in 0..500 {
            assert_eq!(disk.read(0, 8192), Err(IO_ERROR));
        }
        host.wait_for_log("too many messages");
        assert!(host.process.log().lines().count() < 100);
    });
}
