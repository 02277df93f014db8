//! Flushes, and the write-cache toggle.

use gangway_rig::{BlkClient, BlkRequest, random_bytes};
use virtio_bindings::virtio_blk::*;

use super::serve;
use crate::support::*;

const TOGGLE: &[u32] = &[VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_CONFIG_WCE];

/// Changes a sector in each of two ways, and returns how many syncs that took.
fn syncs_for_two_writes(disk: &mut Disk, store: &FakeStore) -> usize {
    let before = store.contents().syncs;
    assert_eq!(disk.write(1, &random_bytes(fastrand::u64(..), 512)), OK);
    assert_eq!(disk.erase(VIRTIO_BLK_T_WRITE_ZEROES, 2, 1, 0), OK);
    let contents = store.contents();
    assert_eq!(contents.is_durable(), contents.syncs > before);
    contents.syncs - before
}

#[test]
fn writes_are_durable_at_once_unless_the_driver_can_flush() {
    let store = FakeStore::new(image());
    let host = serve(&store.path(), "");
    for (features, syncs) in [(&[][..], 2), (&TOGGLE[1..], 2), (&TOGGLE[..1], 0), (TOGGLE, 0)] {
        let mut disk = Disk::connect_with(&host, "disk.sock", features, 8, 0);
        assert_eq!(syncs_for_two_writes(&mut disk, &store), syncs, "{features:?}");
        assert_eq!(disk.flush(), OK);
        assert!(store.contents().is_durable());
    }
    host.wait_for_counter("disk", "syncs", 8);
}

#[test]
fn the_toggle_switches_the_cache_and_flushes_what_is_in_it() {
    let store = FakeStore::new(image());
    let host = serve(&store.path(), "");
    let mut disk = Disk::connect_with(&host, "disk.sock", TOGGLE, 8, 0);
    for (on, syncs) in [(true, 0), (false, 2), (true, 0), (false, 2)] {
        disk.set_write_cache(on);
        assert_eq!(disk.has_write_cache(), on);
        assert!(store.contents().is_durable());
        assert_eq!(syncs_for_two_writes(&mut disk, &store), syncs);
    }
    drop(disk);
    assert!(Disk::connect_with(&host, "disk.sock", TOGGLE, 8, 0).has_write_cache());
}

#[test]
fn after_a_restart_writes_are_durable_wherever_the_guest_may_think_so() {
    let store = FakeStore::new(image());
    for (features, syncs) in [(&[][..], 2), (&TOGGLE[1..], 2), (&TOGGLE[..1], 0), (TOGGLE, 2)] {
        let host = serve(&store.path(), "");
        let mut disk = Disk::reconnect(&host, "disk.sock", features);
        assert_eq!(syncs_for_two_writes(&mut disk, &store), syncs, "{features:?}");
        if features == TOGGLE {
            assert!(!disk.has_write_cache());
            disk.set_write_cache(true);
            assert_eq!(syncs_for_two_writes(&mut disk, &store), 0);
        }
    }
}

#[test]
fn flushes_on_all_queues_share_syncs_and_all_fail_once_one_has() {
    let store = FakeStore::new(image());
    let mut host = serve(&store.path(), &two_pollers());
    let mut client = BlkClient::connect(&host.path("disk.sock"), 4, 32, 512);
    let mut flush_all = |fault| {
        let (stall, mut done) = (store.stall(), Vec::new());
        store.contents().fault = fault;
        (0..32).for_each(|slot| client.submit(slot, &BlkRequest::Flush));
        client.poll(&mut done);
        stall.wait_for_a_call();
        std::thread::sleep(std::time::Duration::from_millis(200));
        client.poll(&mut done);
        assert_eq!(done, [], "no flush may end before the sync");
        drop(stall);
        client.wait().iter().filter(|(_, errno)| *errno == 0).count()
    };
    assert_eq!(flush_all(None), 32);
    assert!(store.contents().syncs < 32);
    assert_eq!(flush_all(Some(fuser::Errno::EIO)), 0);
    drop(client);

    // The store is healthy again, but what was lost stays lost.
    let mut disk = Disk::connect(&host, "disk.sock");
    assert_eq!(disk.flush(), IO_ERROR);
    disk.assert_works();
    drop(disk);
    assert_eq!(Disk::connect_with(&host, "disk.sock", &[], 8, 0).write(0, &[0; 512]), IO_ERROR);
    host.expect_failure("cannot flush disk");
}

#[test]
fn a_write_through_that_fails_to_sync_fails_later_flushes_too() {
    let store = FakeStore::new(image());
    let mut host = serve(&store.path(), "");
    let mut disk = Disk::connect_with(&host, "disk.sock", &[], 8, 0);
    store.contents().fault = Some(fuser::Errno::EIO);
    // With no bytes to write, the sync is the first call.
    assert_eq!(disk.request(VIRTIO_BLK_T_OUT, 0, &[], &[]).0, IO_ERROR);
    assert_eq!(disk.flush(), IO_ERROR);
    host.expect_failure("cannot flush disk");
}
