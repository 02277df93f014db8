//! Every page that the daemon writes is marked, and only while the VMM asks for that.

use gangway_pmd::raw::SharedMemory;
use gangway_rig::DiskLoad;
use vhost::VhostBackend;
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;

use crate::support::*;

const PAGE_LEN: usize = 4096;
/// More than the tests allocate.
const USED_LEN: u32 = 12 << 20;

fn snapshot(memory: &SharedMemory) -> Vec<u8> {
    read(memory, memory.describe().guest_phys_addr, USED_LEN)
}

/// Returns how many pages have changed since `before`, and how many are marked.
#[track_caller]
fn assert_changes_are_marked(memory: &SharedMemory, before: &[u8], log: &DirtyLog) -> [usize; 2] {
    let (first, after, marked) =
        (memory.describe().guest_phys_addr / PAGE_LEN as u64, snapshot(memory), log.take());
    let pages = (first..).zip(before.chunks(PAGE_LEN).zip(after.chunks(PAGE_LEN)));
    let changed: Vec<u64> =
        pages.filter(|(_, (old, new))| old != new).map(|(page, _)| page).collect();
    assert!(
        changed.iter().all(|page| marked.contains(page)),
        "changed {changed:x?}, marked {marked:x?}"
    );
    [changed.len(), marked.len()]
}

#[test]
fn a_disk_marks_its_data_its_status_and_its_ring() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    for ring in [&[][..], &[VIRTIO_F_RING_PACKED]] {
        let mut disk =
            Disk::connect_with(&host, "disk.sock", &[DISK_FEATURES, ring].concat(), 1024, 0);
        let log = DirtyLog::start(&disk.connection, &[&disk.queue]);
        for offset in [1, 1 << 20, (3 << 20) - 1] {
            let base = disk.connection.stop(&disk.queue).unwrap();
            disk.submit(
                VIRTIO_BLK_T_IN,
                7,
                &[],
                &[disk.data.split_at(offset).1.split_at(300 << 10).0],
            );
            let before = snapshot(&disk.memory);
            disk.connection.start(&disk.queue, base).unwrap();
            DirtyLog::switch_on(&disk.connection, &[&disk.queue]);
            // Waiting on the ring would change it.
            gangway_rig::wait_until("the read is done", || {
                disk.queue.ring.pop().unwrap().is_some()
            });
            disk.connection.stop(&disk.queue).unwrap();
            let [changed, marked] = assert_changes_are_marked(&disk.memory, &before, &log);
            assert!(changed > 75 && marked < changed + 10, "{changed} changed, {marked} marked");
        }
    }
}

#[test]
fn a_port_marks_each_way_of_receiving() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    for ring in [&[][..], &[VIRTIO_F_RING_PACKED]] {
        let mut sender = Nic::connect(&host, "a.sock", PLAIN);
        let receiver = Nic::connect(&host, "b.sock", &[PLAIN, ring].concat());
        let log = DirtyLog::start(&receiver.connection, &[&receiver.rx, &receiver.tx]);
        // One buffer, several, and a run on the express path.
        for (len, count) in [(100, 1), (20000, 1), (1500, 30)] {
            let (before, staged) = (snapshot(&receiver.memory), sender.stage(&frame(1, 2, len)));
            sender.offer(vec![staged; count]);
            (0..count).for_each(|_| _ = sender.tx.wait(gangway_rig::PATIENCE).unwrap());
            let [changed, marked] = assert_changes_are_marked(&receiver.memory, &before, &log);
            assert!(
                changed > len * count / PAGE_LEN && marked < changed + 6,
                "{changed} changed, {marked} marked"
            );
        }
    }
}

#[test]
fn logging_goes_on_and_off_and_changes_its_file_under_load() {
    let host = Host::with_neighbour("--blk socket=disk.sock,path=disk.img");
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    for _ in 0..10 {
        load.run(200);
        let first = DirtyLog::start(&load.connection, &[&load.queue]);
        load.run(200);
        let second = DirtyLog::share(&load.connection);
        assert!(!first.take().is_empty());
        load.run(200);
        load.connection.frontend.set_features(load.connection.features()).unwrap();
        assert!(!second.take().is_empty());
        load.run(200);
        assert!(first.take().is_empty() && second.take().is_empty());
    }
    load.assert_stored_in(&host.path("disk.img"));
}

#[test]
fn writes_that_come_before_a_restarted_queues_new_log_are_not_lost() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let _old = DirtyLog::start(&receiver.connection, &[&receiver.rx]);
    for has_traffic in [false, true] {
        let base = receiver.connection.stop(&receiver.pairs[0].rx).unwrap();
        let before = snapshot(&receiver.memory);
        receiver.connection.start(&receiver.pairs[0].rx, base).unwrap();
        if has_traffic {
            sender.send(&frame(1, 2, 5000));
        }
        let log = DirtyLog::share(&receiver.connection);
        match has_traffic {
            true => assert!(assert_changes_are_marked(&receiver.memory, &before, &log)[0] > 1),
            false => assert!(log.take().is_empty()),
        }
    }
}
