//! Addresses as the device knows them.

/// A range of addresses, as the device knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
}

impl Buffer {
    /// The first `len` bytes, or all if there are fewer, and the rest.
    #[inline]
    pub fn split_at(self, len: u32) -> (Self, Self) {
        let len = len.min(self.len);
        (Self { len, ..self }, Self { address: self.address + u64::from(len), len: self.len - len })
    }
}
