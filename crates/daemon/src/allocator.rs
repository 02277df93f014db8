//! Has the GNU C library give back the memory of a VM that has left.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::threads::off_thread;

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

/// That goes through all free memory, so it is done once for all VMs that leave at about one time.
pub fn release_free_pages_soon() {
    const DELAY: Duration = Duration::from_millis(200);
    static IS_DUE: AtomicBool = AtomicBool::new(false);
    if !IS_DUE.swap(true, Relaxed) {
        tokio::spawn(async {
            tokio::time::sleep(DELAY).await;
            IS_DUE.store(false, Relaxed);
            off_thread(release_free_pages).await;
        });
    }
}

fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes the allocator's locks, and touches only free blocks.
    unsafe {
        libc::malloc_trim(0);
    }
}
