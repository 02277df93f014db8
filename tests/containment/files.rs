//! A VMM misuses the files that it shares.

use std::fs::File;
use std::os::fd::AsRawFd;

use gangway_pmd::raw::SharedMemory;
use gangway_rig::{InflightFile, wait_until};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::VhostUserInflight;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo as Region};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;
use vmm_sys_util::eventfd::EventFd;

use super::BAD_DISK;
use crate::support::*;

#[test]
fn a_call_or_error_eventfd_that_would_block_holds_nobody_up() {
    let host = Host::with_neighbour(BAD_DISK);
    let mut disk = Disk::connect(&host, "bad.sock");
    let full = EventFd::new(libc::EFD_NONBLOCK).unwrap();
    disk.connection.frontend.set_vring_call(0, &full).unwrap();
    disk.connection.frontend.set_vring_err(0, &full).unwrap();
    let refill = || {
        let _ = full.read();
        full.write(u64::MAX - 1).unwrap();
    };
    refill();
    // The daemon's descriptor shares this flag.
    // SAFETY: `full` is open for the length of the call.
    #[allow(unsafe_code)]
    rustix::io::ioctl_fionbio(
        unsafe { std::os::fd::BorrowedFd::borrow_raw(full.as_raw_fd()) },
        false,
    )
    .unwrap();

    for _ in 0..3 {
        disk.queue.ring.request_interrupt();
        disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[]);
        wait_until("the request is done", || disk.queue.ring.pop().unwrap().is_some());
        host.assert_neighbour_is_served();
        refill();
    }
    assert_eq!(host.counter("bad", "interrupts"), 3);
    disk.queue.ring.add(&[disk.data], &[]).unwrap();
    disk.queue.notify().unwrap();
    host.wait_for_log("queue 0 stopped");
}

#[test]
fn memory_that_shrinks_costs_only_its_own_device() {
    let host = Host::with_neighbour(&format!(
        "{BAD_DISK} --net socket=bad-net.sock --net socket=sender.sock"
    ));
    let disk = Disk::connect(&host, "bad.sock");
    disk.memory.file().set_len(0).unwrap();
    wait_until("the queue stops", || {
        disk.queue.kick().unwrap();
        host.process.log().contains("bad: queue 0 stopped: the VMM has cut short the file")
    });
    drop(disk);
    assert_eq!(Disk::connect(&host, "bad.sock").read(0, 512).unwrap(), image()[..512]);

    // Here it is the sender's turn that takes the fault.
    let [mut sender, mut receiver] =
        ["sender.sock", "bad-net.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    sender.send(&frame(1, 2, 1000));
    receiver.receive();
    receiver.memory.file().set_len(0).unwrap();
    wait_until("the queue stops", || {
        sender.send(&frame(1, 2, 1000));
        host.process.log().contains("bad-net: queue 0 stopped")
    });
    drop(receiver);
    let (mut receiver, sent) = (Nic::connect(&host, "bad-net.sock", PLAIN), frame(1, 2, 60));
    sender.send(&sent);
    assert_eq!(receiver.receive(), sent);
}

#[test]
fn logs_that_shrink_harm_nobody() {
    let host = Host::with_neighbour(BAD_DISK);
    let mut disk = Disk::connect(&host, "bad.sock");
    let mut inflight = InflightFile::obtain(&mut disk.connection, 128);
    assert!(inflight.file.set_len(0).is_err(), "ours is sealed");
    inflight.file = memfd_create("own", MemfdFlags::CLOEXEC).unwrap().into();
    inflight.file.set_len(inflight.place.mmap_size).unwrap();
    inflight.share(&mut disk.connection).unwrap();
    let dirty = DirtyLog::start(&disk.connection, &[&disk.queue]);
    [&inflight.file, &dirty.0].into_iter().for_each(|file| file.set_len(0).unwrap());
    assert_eq!(disk.read(0, 512).unwrap(), image()[..512]);
}

#[test]
fn files_that_are_unfit_or_beyond_a_limit_are_refused() {
    let store = FakeStore::new(image());
    let host = Host::with_neighbour(BAD_DISK);
    let memory = SharedMemory::new(0, 4096).unwrap();
    let (region, on_fuse) = (memory.describe(), File::open(store.path()).unwrap());
    let (pipe, _writer) = std::io::pipe().unwrap();
    let refuses = |cause: &str, attempt: &dyn Fn(&mut Frontend) -> vhost::Result<()>| {
        assert!(
            attempt(&mut Disk::connect(&host, "bad.sock").connection.frontend).is_err(),
            "{cause}"
        );
        host.wait_for_log(cause);
    };
    let add = |vmm: &mut Frontend, region| vmm.add_mem_region(&region).map(drop);
    refuses("is on FUSE", &|vmm| add(vmm, Region { mmap_handle: on_fuse.as_raw_fd(), ..region }));
    refuses("cannot map", &|vmm| add(vmm, Region { mmap_handle: pipe.as_raw_fd(), ..region }));
    refuses("of a file that has 4096", &|vmm| add(vmm, Region { memory_size: 8192, ..region }));
    refuses("more than 256 memory regions", &|vmm| {
        (0..256).try_for_each(|page| add(vmm, Region { guest_phys_addr: 4096 * page, ..region }))
    });
    refuses("beyond 4 GiB", &|vmm| {
        vmm.set_log_base(
            0,
            Some(VhostUserDirtyLogRegion {
                mmap_size: 1 << 40,
                mmap_offset: 0,
                mmap_handle: region.mmap_handle,
            }),
        )
    });
    refuses("raise queues=", &|vmm| {
        vmm.get_inflight_fd(&VhostUserInflight::new(0, 0, 3, 8)).map(drop)
    });
}
