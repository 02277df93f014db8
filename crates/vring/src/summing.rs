//! Copies bytes and takes their Internet checksum (RFC 1071) in one pass.
//!
//! Each byte is loaded once, and that value is both stored and added. So the sum is that of the copy,
//! whatever a guest does to either side meanwhile.

/// The one's-complement sum of a run of bytes that comes in pieces.
#[derive(Default)]
pub(crate) struct Sum {
    /// Of little-endian words, and not yet folded.
    total: u64,
}

impl Sum {
    /// Copies `len` bytes, which lie at `offset` in the run, and adds them.
    ///
    /// # Safety
    ///
    /// `from` must be valid for reading `len` bytes, and `to` for writing as many.
    #[inline(always)]
    pub(crate) unsafe fn add(&mut self, offset: usize, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for the pointers.
        let piece = fold(unsafe { add_with_best_vectors(from, to, len) });
        // At an odd offset, each byte belongs in the other half of its word.
        self.total += u64::from(if offset % 2 == 1 { piece.swap_bytes() } else { piece });
    }

    #[inline]
    pub(crate) fn finish(self) -> u16 {
        fold(self.total).swap_bytes()
    }
}

#[inline]
fn fold(total: u64) -> u16 {
    let half = (total.wrapping_add(total.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

/// # Safety
///
/// As for [`Sum::add`], for the `T` at `at`.
#[inline(always)]
unsafe fn pass<T: Copy>(from: *const u8, to: *mut u8, at: usize) -> T {
    // SAFETY: the caller vouches for the pointers. The compiler may not repeat a volatile load.
    unsafe {
        let value = from.add(at).cast::<Unaligned<T>>().read_volatile().0;
        to.add(at).cast::<T>().write_unaligned(value);
        value
    }
}

/// # Safety
///
/// As for [`Sum::add`].
#[inline(always)]
unsafe fn add_with_best_vectors(from: *const u8, to: *mut u8, len: usize) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has just been found to have AVX2. The caller vouches for the rest.
        return unsafe { add_with_avx2(from, to, len) };
    }
    // SAFETY: the caller vouches for the pointers.
    unsafe { add_words(from, to, 0, len) }
}

/// # Safety
///
/// As for [`Sum::add`]. `start` is even, and at most `len`.
#[inline(always)]
unsafe fn add_words(from: *const u8, to: *mut u8, start: usize, len: usize) -> u64 {
    let (mut total, mut at) = (0, start);
    while at + 8 <= len {
        // SAFETY: the word ends within `len`.
        let word = u64::from_le(unsafe { pass::<u64>(from, to, at) });
        total += (word >> 32) + (word & 0xffff_ffff);
        at += 8;
    }
    for at in at..len {
        // SAFETY: the byte is within `len`.
        total += u64::from(unsafe { pass::<u8>(from, to, at) }) << (at % 2 * 8);
    }
    total
}

/// # Safety
///
/// As for [`Sum::add`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn add_with_avx2(from: *const u8, to: *mut u8, len: usize) -> u64 {
    use std::arch::x86_64::*;

    const VECTOR_LEN: usize = size_of::<__m256i>();
    /// The halves of a block add up to less than 2^32.
    const BLOCK_LEN: usize = 1 << 17;

    let (mut total, mut at) = (0, 0);
    while at + VECTOR_LEN <= len {
        let end = len.min(at + BLOCK_LEN);
        let (mut whole, mut high) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        let mut step = |at| {
            // SAFETY: both loops below keep the vector within `len`.
            let words = unsafe { pass::<__m256i>(from, to, at) };
            whole = _mm256_add_epi32(whole, words);
            high = _mm256_add_epi32(high, _mm256_srli_epi32::<16>(words));
        };
        // The compiler unrolls no loop with a volatile load.
        while at + 4 * VECTOR_LEN <= end {
            (0..4).for_each(|vector| step(at + vector * VECTOR_LEN));
            at += 4 * VECTOR_LEN;
        }
        while at + VECTOR_LEN <= end {
            step(at);
            at += VECTOR_LEN;
        }
        let low = _mm256_sub_epi32(whole, _mm256_slli_epi32::<16>(high));
        // SAFETY: both types are 32 plain bytes.
        let lanes: [u32; 8] = unsafe { std::mem::transmute(_mm256_add_epi32(low, high)) };
        total += u64::from(lanes.into_iter().fold(0, u32::wrapping_add));
    }
    // SAFETY: `at` is a multiple of the vector's length, within `len`.
    total + unsafe { add_words(from, to, at, len) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain_sum(bytes: &[u8]) -> u16 {
        let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
        match bytes.chunks(2).map(word).sum::<u64>() {
            0 => 0,
            total => ((total - 1) % 0xffff + 1) as u16,
        }
    }

    #[test]
    fn a_run_has_the_same_sum_and_copy_wherever_it_is_cut() {
        let noise: Vec<u8> =
            (0..300_000u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 11) as u8).collect();
        for data in [noise, vec![0xff; 300_000], vec![0; 300_000]] {
            for len in (0..140).chain([1448, 65535, 299_999]) {
                for cut in [0, 1, 2, 33, 74].map(|cut: usize| cut.min(len)) {
                    let (bytes, mut copy) = (&data[1..1 + len], vec![0xee; len + 1]);
                    let (from, to, mut sum) = (bytes.as_ptr(), copy.as_mut_ptr(), Sum::default());
                    // SAFETY: both buffers have `len` bytes.
                    let without_vectors = unsafe {
                        sum.add(0, from, to, cut);
                        sum.add(cut, from.add(cut), to.add(cut), len - cut);
                        add_words(from, to, 0, len)
                    };
                    assert_eq!(sum.finish(), plain_sum(bytes), "{len} bytes, cut at {cut}");
                    assert_eq!(fold(without_vectors).swap_bytes(), plain_sum(bytes));
                    assert!(copy[..len] == *bytes && copy[len] == 0xee);
                }
            }
        }
    }
}
