//! The memory that our own front end shares.

use gangway_pmd::raw::SharedMemory;

/// Starts above 4 GiB, so that an address which is cut short or left untranslated shows.
pub fn guest_memory() -> SharedMemory {
    SharedMemory::new(5 << 30, 256 << 20).unwrap()
}

pub fn read(memory: &SharedMemory, address: u64, len: u32) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    memory.read(address, &mut bytes).unwrap();
    bytes
}
