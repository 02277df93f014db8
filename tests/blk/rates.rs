//! Limits on requests and bytes. Only upper bounds are checked, which no slow machine can break.

use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_FLUSH;

use crate::support::*;

#[test]
fn a_limit_holds_for_all_queues_together_and_fails_no_request() {
    for keys in ["iops=200", "bandwidth=800K", "iops=1M,bandwidth=800K"] {
        let host =
            Host::start(&format!("--blk socket=disk.sock,path=disk.img,{keys}{}", two_pollers()));
        let mut client = BlkClient::connect(&host.path("disk.sock"), 4, 200, 4096);
        let (start, parts) = (Instant::now(), std::slice::from_ref(&(0..4096)));
        for slot in 0..200 {
            let offset = 4096 * slot as u64;
            let requests =
                [BlkRequest::Read { offset, parts }, BlkRequest::Write { offset, parts }];
            client.submit(slot, &requests[slot / 4 % 2]);
        }
        assert_eq!(client.wait().iter().filter(|(_, errno)| *errno == 0).count(), 200);
        // A burst of 20, and one more for each queue.
        assert!(start.elapsed() >= Duration::from_millis(5 * (200 - 20 - 5)), "{keys}");
    }
}

#[test]
fn a_disk_that_waits_for_its_limit_costs_nothing_and_can_be_stopped() {
    let host =
        Host::start("--blk socket=disk.sock,path=disk.img,bandwidth=512 --blk socket=b,null=1M");
    let mut disk = Disk::connect(&host, "disk.sock");
    assert_eq!(disk.write(0, &vec![1; 1 << 20]), OK);
    disk.submit(VIRTIO_BLK_T_FLUSH, 0, &[], &[]);
    assert_idle(&host);
    assert_eq!(Disk::connect(&host, "b").flush(), OK);
    assert_eq!(disk.connection.stop(&disk.queue).unwrap(), 1, "the flush stays in the ring");
}
