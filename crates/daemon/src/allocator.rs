//! Has the GNU C library give back the memory of a VM that has left.

#![allow(unsafe_code)]

use std::sync::Mutex;

/// Left alone, the library raises this to the largest block that has been freed, and then keeps
/// megabytes in the arena of every thread.
#[cfg(target_env = "gnu")]
const OWN_MAPPING_FROM: i32 = 256 << 10;

pub fn set_up() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes the allocator's lock, and changes one of its settings.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_FROM);
    }
}

/// It goes through all free memory, so one call stands for all that come meanwhile.
pub fn release_free_pages() {
    static IS_BUSY: Mutex<()> = Mutex::new(());
    let Ok(_alone) = IS_BUSY.try_lock() else { return };
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes the allocator's locks, and touches only free blocks.
    unsafe {
        libc::malloc_trim(0);
    }
}
