//! Guest buffers for a transfer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gangway_poll::Transfer;
use gangway_vring::{GuestMemory, Queue, RegionLayout, RingFeatures, RingLayout};
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_ring::VRING_DESC_F_NEXT;

const PAGE_LEN: u64 = 4096;
const RING: RingLayout = RingLayout { size: 64, descriptors: 0, available: 1024, used: 2048 };

#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    /// How far behind the start of a page it begins.
    pub(super) skew: u64,
    pub(super) len: u64,
}

/// A transfer that holds `buffers`. Only a ring hands out guest bytes, so they go through one.
pub(super) fn transfer_with(buffers: &[Buffer]) -> Box<Transfer> {
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    let mut transfer = Transfer::new(Arc::new(file.try_clone().unwrap()), 0);
    if buffers.is_empty() {
        return transfer;
    }

    let mut size = PAGE_LEN;
    for (index, buffer) in (0..).zip(buffers) {
        let address = size + buffer.skew;
        let next = index + 1;
        let flags = if next < buffers.len() as u64 { VRING_DESC_F_NEXT } else { 0 };
        let descriptor = [address, buffer.len | (u64::from(flags) << 32) | (next << 48)];
        file.write_all_at(descriptor.map(u64::to_le_bytes).as_flattened(), 16 * index).unwrap();
        size = (address + buffer.len).next_multiple_of(PAGE_LEN);
    }
    // The available index. The one entry is zero already, which is the chain's head.
    file.write_all_at(&1u16.to_le_bytes(), RING.available + 2).unwrap();
    file.set_len(size).unwrap();

    let mut memory = GuestMemory::default();
    let region = RegionLayout { guest_address: 0, vmm_address: 0, file_offset: 0, size };
    memory.add(region, file).unwrap();
    let mut queue = Queue::new(Arc::new(memory), RING, RingFeatures::default(), 0).unwrap();
    queue.fill(1).unwrap();
    transfer.guest.hold(queue.window().chain(0).unwrap().readable);
    transfer
}
