//! `gangway pause` and `gangway resume`.

use std::time::Duration;

use virtio_bindings::virtio_blk::VIRTIO_BLK_T_OUT;

use crate::support::*;

#[test]
fn a_paused_disk_is_durable_and_still_until_it_is_resumed_or_its_time_is_up() {
    let store = FakeStore::new(image());
    let host =
        Host::with_neighbour(&format!("--blk socket=disk.sock,path={}", store.path().display()));
    let mut disk = Disk::connect(&host, "disk.sock");
    for times_out in [false, true] {
        disk.assert_works();
        assert!(!store.contents().is_durable());
        host.control(
            "pause",
            if times_out { "disk --timeout 500ms" } else { "disk --timeout 10min" },
        );
        disk.submit(VIRTIO_BLK_T_OUT, 0, &[disk.data.split_at(512).0], &[]);
        if !times_out {
            assert!(disk.queue.wait(Duration::from_millis(300)).unwrap().is_none());
            assert!(store.contents().is_durable());
            await_condition(&host, "disk", "paused");
            host.assert_neighbour_is_served();
            host.control("resume", "disk");
        }
        assert_eq!(disk.finish().0, OK);
    }
    assert_daemon_refuses(&host, "resume", "disk", "no longer paused: its pause has timed out");

    assert_daemon_refuses(&host, "pause", "disk nobody", "there is no disk nobody");
    disk.assert_works();
}
