//! What an inflight log carries, and the logs that we cannot use.

use std::os::unix::fs::FileExt;

use gangway_rig::{Base, DiskLoad, InflightFile};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_IN};

use crate::support::*;

const DISK: &str = "--blk socket=disk.sock,path=disk.img";

/// As docs/restarts.md describes it, for one ring of 8 whose head 0 is in flight, with the write
/// cache off. Every later release must read this.
fn log_of_version_one() -> Vec<u8> {
    let header = [u64::from_le_bytes(*b"gangwayI"), 1, 8 << 16 | 1, 0x1234, 2, 0, 0, 0];
    let queue = [7 << 16, 0, 0, 0, 0, 0, 0, 0];
    let (finished, in_flight) = ([7, 0, 5, 0], [u64::MAX, 1, 0, 0]);
    let words = [&header[..], &queue, &finished, &in_flight, &[0; 24]].concat();
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn a_log_of_version_one_is_replayed() {
    let host = Host::start(DISK);
    let mut disk = Disk::connect_with(
        &host,
        "disk.sock",
        &[VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_CONFIG_WCE],
        8,
        0,
    );
    let log = InflightFile::obtain(&mut disk.connection, 8);
    disk.connection.stop(&disk.queue).unwrap();
    assert_eq!({ log.place.mmap_size }, log_of_version_one().len() as u64);
    log.file.write_all_at(&log_of_version_one(), 0).unwrap();
    disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(512).0]);
    // Only the log still knows the head.
    disk.memory.store(disk.queue.ring.parts().available + 4, 999).unwrap();

    disk.connection.reopen(&host.path("disk.sock")).unwrap();
    log.share(&mut disk.connection).unwrap();
    disk.connection.start(&disk.queue, 1).unwrap();
    assert_eq!(disk.finish(), (OK, 513));
    assert!(!disk.has_write_cache());
}

#[test]
fn a_foreign_or_later_log_is_refused_and_left_as_it_is() {
    let host = Host::with_neighbour(DISK);
    for (word, value, cause) in
        [(0, 1, "not one of ours"), (1, 2, "has version 2"), (2, 9, "not one of ours")]
    {
        let mut disk = Disk::connect(&host, "disk.sock");
        let log = InflightFile::obtain(&mut disk.connection, 8);
        let mut bytes = log_of_version_one();
        bytes[8 * word] = value;
        log.file.write_all_at(&bytes, 0).unwrap();
        assert!(log.share(&mut disk.connection).is_err());
        host.wait_for_log(cause);
        let mut after = vec![0; bytes.len()];
        log.file.read_exact_at(&mut after, 0).unwrap();
        assert_eq!(after, bytes);
    }
}

#[test]
fn requests_from_before_a_reset_are_not_replayed_into_the_new_ring() {
    for packed in [false, true] {
        let store = FakeStore::new(image());
        let mut host =
            Host::start(&format!("--blk socket=disk.sock,path={}", store.path().display()));
        let mut load = DiskLoad::connect(&host.path("disk.sock"), packed, 0);
        load.run(50);
        load.drain();
        let stall = store.stall();
        load.top_up();
        host.kill_during(stall);
        host.start_again();

        let mut fresh = DiskLoad::connect(&host.path("disk.sock"), packed, 0);
        fresh.log = load.log;
        fresh.reconnect(Base::Used);
        host.wait_for_log("is not the one in the inflight log");
        fresh.run(100);
        assert!(!host.process.log().contains(REPLAY));
    }
}

#[test]
fn the_write_cache_stays_as_the_guest_left_it() {
    let mut host = Host::start(DISK);
    let mut disk = Disk::connect_with(
        &host,
        "disk.sock",
        &[VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_CONFIG_WCE],
        8,
        0,
    );
    let log = InflightFile::obtain(&mut disk.connection, 8);
    for (change, syncs) in [(None, 0), (Some(false), 1), (None, 1), (Some(true), 0)] {
        change.into_iter().for_each(|on| disk.set_write_cache(on));
        host.process.kill();
        host.start_again();
        disk.connection.reopen(&host.path("disk.sock")).unwrap();
        log.share(&mut disk.connection).unwrap();
        disk.connection.start(&disk.queue, 0).unwrap();
        disk.assert_works();
        host.wait_for_counter("disk", "reads", 1);
        assert_eq!(host.counter("disk", "syncs"), syncs, "{change:?}");
    }
}
