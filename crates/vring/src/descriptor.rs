//! A private copy of a descriptor, from a ring of either format.

pub(crate) const DESCRIPTOR_LEN: u32 = 16;

#[derive(Clone, Copy)]
pub(crate) struct Descriptor {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) flags: u16,
    /// The next descriptor in a split ring, and the chain's ID in a packed one.
    pub(crate) link: u16,
}

impl Descriptor {
    #[inline]
    pub(crate) fn split([address, rest]: [u64; 2]) -> Self {
        Self { address, len: rest as u32, flags: (rest >> 32) as u16, link: (rest >> 48) as u16 }
    }

    #[inline]
    pub(crate) fn packed([address, rest]: [u64; 2]) -> Self {
        Self { address, len: rest as u32, link: (rest >> 32) as u16, flags: (rest >> 48) as u16 }
    }

    #[inline]
    pub(crate) fn has(&self, flag: u32) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

/// # Safety
///
/// The 16 bytes at `entry` must be mapped. They need not be aligned.
#[inline]
pub(crate) unsafe fn read_words(entry: *const u8) -> [u64; 2] {
    #[repr(C, packed)]
    struct Unaligned(u64);

    let words = entry.cast::<Unaligned>();
    // SAFETY: the caller vouches for both words, and their type asks for no alignment.
    unsafe { [words.read_volatile().0, words.add(1).read_volatile().0] }.map(u64::from_le)
}
