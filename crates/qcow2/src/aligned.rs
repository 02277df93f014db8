//! Buffers that direct I/O takes as they are.

use std::ops::{Deref, DerefMut, Range};

const ALIGNMENT: usize = 4096;

/// It starts as zeroes.
pub struct Aligned(Vec<u8>, Range<usize>);

impl Aligned {
    pub fn new(len: usize) -> Self {
        let bytes = vec![0; len + ALIGNMENT];
        let start = bytes.as_ptr().align_offset(ALIGNMENT);
        Self(bytes, start..start + len)
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0[self.1.clone()]
    }
}
