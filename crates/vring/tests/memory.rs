//! The checks on what a VMM says about memory and rings.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gangway_vring::{
    GuestMemory, MAX_REGIONS, MemoryError, Queue, RegionLayout, RingError, RingFeatures, RingLayout,
};
use rustix::fs::{MemfdFlags, memfd_create};

const RING: RingLayout = RingLayout { size: 4, descriptors: 0, available: 64, used: 128 };

fn memfd(len: u64) -> File {
    let file = File::from(memfd_create("guest", MemfdFlags::empty()).unwrap());
    file.set_len(len).unwrap();
    file
}

fn region(address: u64, size: u64) -> RegionLayout {
    RegionLayout { guest_address: address, vmm_address: address, file_offset: 0, size }
}

fn queue(file: &File, region: RegionLayout, ring: RingLayout) -> Result<Queue, RingError> {
    let mut memory = GuestMemory::default();
    memory.add(region, file.try_clone().unwrap()).unwrap();
    Queue::new(Arc::new(memory), ring, RingFeatures::default(), 0)
}

#[test]
fn bad_regions_are_refused() {
    let mut memory = GuestMemory::default();
    memory.add(region(4096, 4096), memfd(4096)).unwrap();
    assert!(matches!(memory.add(region(0, 0), memfd(4096)), Err(MemoryError::BadRange(_))));
    assert!(matches!(memory.add(region(u64::MAX, 2), memfd(4096)), Err(MemoryError::BadRange(_))));
    assert!(matches!(memory.add(region(8191, 2), memfd(4096)), Err(MemoryError::Overlap(_))));
    assert!(matches!(
        memory.add(region(8192, 4097), memfd(4096)),
        Err(MemoryError::PastEndOfFile { .. })
    ));
    assert!(matches!(
        memory.add(region(8192, 1 << 45), memfd(1 << 45)),
        Err(MemoryError::TooLarge(_))
    ));
    assert!(matches!(memory.remove(region(4096, 1)), Err(MemoryError::Unknown(_))));
    for address in 1..MAX_REGIONS as u64 {
        memory.add(region(address, 1), memfd(1)).unwrap();
    }
    assert!(matches!(memory.add(region(0, 1), memfd(1)), Err(MemoryError::TooManyRegions(_))));
    memory.remove(region(4096, 4096)).unwrap();
    memory.add(region(8191, 2), memfd(4096)).unwrap();
}

#[test]
fn bad_rings_are_refused() {
    let refusal = |ring| queue(&memfd(4096), region(0, 4096), ring).err();
    assert_eq!(refusal(RING), None);
    for size in [0, 3, 65536] {
        assert_eq!(refusal(RingLayout { size, ..RING }), Some(RingError::BadSize(size)));
    }
    assert_eq!(refusal(RingLayout { used: 130, ..RING }), Some(RingError::Misaligned(130)));
    // Only the event field at the very end lies outside.
    assert_eq!(
        refusal(RingLayout { used: 4060, ..RING }),
        Some(RingError::RingOutsideMemory(4060))
    );
}

#[test]
fn a_region_need_not_start_or_end_on_a_page() {
    let file = memfd(5000);
    let mut queue =
        queue(&file, RegionLayout { file_offset: 4000, ..region(0, 1000) }, RING).unwrap();
    file.write_all_at([996u64, 4].map(u64::to_le_bytes).as_flattened(), 4000).unwrap();
    file.write_all_at(&[0, 0, 1, 0], 4000 + RING.available).unwrap();
    file.write_all_at(b"last", 4996).unwrap();
    assert_eq!(queue.fill(1), Ok(1));
    let mut read = [0; 4];
    queue.window().chain(0).unwrap().readable.read(&mut read);
    assert_eq!(&read, b"last");
}

#[test]
fn memory_that_shrinks_stops_only_its_own_queue() {
    let (file, other_file) = (memfd(4096), memfd(4096));
    let mut victim = queue(&file, region(0, 4096), RING).unwrap();
    let mut bystander = queue(&other_file, region(0, 4096), RING).unwrap();
    file.set_len(0).unwrap();
    assert_eq!(victim.fill(1), Ok(0), "this look takes the SIGBUS");
    assert_eq!(victim.fill(1), Err(RingError::MemoryTruncated));
    assert_eq!(bystander.fill(1), Ok(0));
}
