//! All that the host of a guest with split memory can see and change.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::thread;

use gangway_rig::Guest;
use memchr::memmem::Finder;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

pub struct SharedMemory(MmapRegion);

impl SharedMemory {
    pub fn of(guest: &Guest) -> Self {
        let mut files = fs::read_dir(format!("/proc/{}/fd", guest.qemu.id())).unwrap().flatten();
        let memfd = files.find(|file| {
            fs::read_link(file.path())
                .is_ok_and(|to| to.to_string_lossy().contains("memory-backend"))
        });
        let file = File::options().read(true).write(true).open(memfd.unwrap().path()).unwrap();
        let len = file.metadata().unwrap().len() as usize;
        Self(MmapRegion::from_file(FileOffset::new(file, 0), len).unwrap())
    }

    pub fn find(&self, needle: &[u8]) -> Option<usize> {
        self.find_in(0..self.0.len(), needle)
    }

    /// It may look a little beyond the range.
    pub fn find_in(&self, range: std::ops::Range<usize>, needle: &[u8]) -> Option<usize> {
        const STEP: usize = 1 << 16;
        let (finder, mut copy) = (Finder::new(needle), vec![0_u8; STEP + needle.len()]);
        range.step_by(STEP).find_map(|start| {
            let len = self.0.as_volatile_slice().offset(start).unwrap().copy_to(&mut copy);
            Some(start + finder.find(&copy[..len])?)
        })
    }

    pub fn is_zero(&self, range: std::ops::Range<usize>) -> bool {
        range.into_iter().all(|offset| self.byte(offset).load(Relaxed) == 0)
    }

    pub fn byte(&self, offset: usize) -> &AtomicU8 {
        self.0.get_atomic_ref(offset).unwrap()
    }
}

/// Repeats `step` on another thread for as long as `work` takes.
pub fn meanwhile<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                step();
            }
        });
        let _even_on_panic = SetOnDrop(&done);
        work()
    })
}
