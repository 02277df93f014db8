//! Survives the SIGBUS that follows when a VMM cuts short a file that we have mapped.
//!
//! The handler swaps the whole mapping for blank private pages, so that the faulting access can
//! finish, and marks it. Queues look at the mark and stop.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, Once, PoisonError};
use std::{io, mem, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Half of the kernel's default `vm.max_map_count`, which leaves the daemon room of its own.
const MAX_MAPPINGS: usize = 32768;

/// A fixed table, because a signal handler may neither lock nor allocate.
static RANGES: [Range; MAX_MAPPINGS] = [const { Range::vacant() }; MAX_MAPPINGS];
static TRIPPED: AtomicUsize = AtomicUsize::new(0);

struct Range {
    /// Zero while the entry is vacant.
    start: AtomicUsize,
    len: AtomicUsize,
    tripped: AtomicBool,
}

impl Range {
    const fn vacant() -> Self {
        Self {
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
            tripped: AtomicBool::new(false),
        }
    }

    /// Swaps in blank pages if `address` is in this range.
    fn absorb(&self, address: usize) -> bool {
        let (start, len) = (self.start.load(SeqCst), self.len.load(SeqCst));
        // The second look rules out a `len` that belongs to the entry's next user.
        if start == 0 || address.wrapping_sub(start) >= len || self.start.load(SeqCst) != start {
            return false;
        }
        if !self.tripped.swap(true, SeqCst) {
            TRIPPED.fetch_add(1, SeqCst);
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the caller of `Guard::new` allowed these pages to be replaced, and the faulting
        // thread keeps the guard alive.
        unsafe { mmap_anonymous(start as *mut c_void, len, protection, flags) }.is_ok()
    }
}

/// Protects one mapping until it is dropped.
pub(crate) struct Guard(&'static Range);

impl Guard {
    /// # Safety
    ///
    /// The range must be one whole mapping that outlives the guard, and whose contents may be
    /// replaced at any moment.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        static HANDLER: Once = Once::new();
        static CLAIMING: Mutex<()> = Mutex::new(());
        HANDLER.call_once(|| set_handler(on_sigbus as *const () as usize));

        let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);
        let range = RANGES
            .iter()
            .find(|range| range.start.load(SeqCst) == 0)
            .ok_or_else(|| io::Error::other("the daemon has too many mappings"))?;
        range.len.store(len, SeqCst);
        range.start.store(start as usize, SeqCst);
        Ok(Self(range))
    }

    pub(crate) fn has_tripped(&self) -> bool {
        self.0.tripped.load(Relaxed)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.0.tripped.swap(false, SeqCst) {
            TRIPPED.fetch_sub(1, SeqCst);
        }
        self.0.start.store(0, SeqCst);
    }
}

/// One load that spares the hot path a look at every guard.
#[inline]
pub(crate) fn any_tripped() -> bool {
    TRIPPED.load(Relaxed) != 0
}

extern "C" fn on_sigbus(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: with SA_SIGINFO the kernel passes a valid record, which for SIGBUS has an address.
    let address = unsafe { (*info).si_addr() } as usize;
    if !RANGES.iter().any(|range| range.absorb(address)) {
        // Not guest memory: the access repeats and kills the process, as it should.
        set_handler(libc::SIG_DFL);
    }
}

fn set_handler(handler: libc::sighandler_t) {
    // SAFETY: all zeroes is a valid `sigaction`, and `on_sigbus` uses only atomics and system
    // calls. The call cannot fail for SIGBUS.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}
