//! Guest buffers that outlive the turn in which they left the ring.

use std::sync::Arc;

use libc::iovec;

use crate::bytes::advance;
use crate::{GuestBytes, GuestMemory};

/// Guest buffers, together with a hold on the memory that they lie in. A lease is reused from
/// request to request, so that it neither allocates nor touches a reference count.
#[derive(Default)]
pub struct Lease {
    memory: Arc<GuestMemory>,
    segments: Vec<iovec>,
    /// The first segment that is not used up.
    front: usize,
    len: usize,
}

// SAFETY: the pointers lead into `memory`, which any thread may use and which moves with them.
unsafe impl Send for Lease {}

impl Lease {
    /// Lets go of the earlier buffers and holds `bytes`.
    #[inline]
    pub fn hold(&mut self, mut bytes: GuestBytes<'_>) {
        if !Arc::ptr_eq(&self.memory, bytes.memory) {
            self.memory = Arc::clone(bytes.memory);
        }
        self.front = 0;
        self.len = bytes.len();
        self.segments.clear();
        while let Some(piece) = bytes.next_piece(usize::MAX) {
            self.segments.push(piece);
        }
    }

    #[inline]
    pub fn bytes(&self) -> GuestBytes<'_> {
        // SAFETY: `hold` took the segments and the memory from one `GuestBytes`.
        unsafe { GuestBytes::new(&self.memory, self.iovecs(), self.len) }
    }

    /// What is left, for the kernel. None is empty, and all stay valid until the lease changes.
    #[inline]
    pub fn iovecs(&self) -> &[iovec] {
        &self.segments[self.front..]
    }

    /// Drops up to `count` bytes from the front.
    #[inline]
    pub fn advance(&mut self, mut count: usize) {
        while let Some(segment) = self.segments.get_mut(self.front) {
            let step = count.min(segment.iov_len);
            advance(segment, step);
            count -= step;
            self.len -= step;
            if segment.iov_len > 0 {
                break;
            }
            self.front += 1;
        }
    }

    /// Whether the memory has been swapped for blank pages, which voids any I/O on it.
    #[inline]
    pub fn is_void(&self) -> bool {
        self.memory.was_truncated()
    }
}
