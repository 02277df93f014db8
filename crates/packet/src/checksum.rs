//! The Internet checksum (RFC 1071), with the widest vectors that the CPU has.

use crate::fields::tcp;

pub const INTACT: u16 = 0xffff;
/// A header is summed sooner than the vector loop is entered.
const MIN_VECTOR_LEN: usize = 64;

/// The folded one's-complement sum of `bytes`, added to `seed`. Intact data sums to `INTACT`.
#[inline]
pub fn sum(seed: u16, bytes: &[u8]) -> u16 {
    // The sum is the same in either byte order, but for a swap at the end.
    let (words, rest) = bytes.as_chunks();
    let total = if bytes.len() < MIN_VECTOR_LEN {
        words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum()
    } else {
        add_with_best_vectors(words)
    };
    let rest = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    fold(total + rest + u64::from(seed.swap_bytes())).swap_bytes()
}

/// The sum of two runs of bytes, of which the first has an even length.
#[inline]
pub fn add(first: u16, second: u16) -> u16 {
    let (total, carry) = first.overflowing_add(second);
    total + u16::from(carry)
}

#[inline]
fn fold(total: u64) -> u16 {
    // Adding a word to itself with its halves swapped leaves the sum and its carry in the top half.
    let half = (total.wrapping_add(total.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[allow(unsafe_code)]
fn add_with_best_vectors(words: &[[u8; 4]]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(words: &[[u8; 4]]) -> u64 {
            add_halves(words)
        }
        // SAFETY: the CPU has just been found to have AVX2.
        return unsafe { with_avx2(words) };
    }
    add_halves(words)
}

/// Adds up the 16-bit halves of `words`, in a form that the compiler turns into vector code.
#[inline(always)]
fn add_halves(words: &[[u8; 4]]) -> u64 {
    let mut total = 0;
    // So many halves cannot overflow 32 bits.
    for block in words.chunks(1 << 16) {
        let (mut whole, mut high) = (0u32, 0u32);
        for word in block {
            let word = u32::from_le_bytes(*word);
            whole = whole.wrapping_add(word);
            high = high.wrapping_add(word >> 16);
        }
        total += u64::from(whole.wrapping_sub(high << 16)) + u64::from(high);
    }
    total
}

/// Completes a [`Partial`](crate::Checksum::Partial) checksum, if its field is inside the frame.
pub fn finish_checksum(frame: &mut [u8], start: u16, offset: u16) {
    let Some(covered) = frame.get_mut(start.into()..) else { return };
    let checksum = match !sum(0, covered) {
        // To UDP a zero means no checksum.
        0 if usize::from(offset) != tcp::CHECKSUM => 0xffff,
        other => other,
    };
    if let Some(field) = covered.get_mut(offset.into()..).and_then(<[u8]>::first_chunk_mut) {
        *field = checksum.to_be_bytes();
    }
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;

    use super::*;

    #[test]
    fn every_length_and_alignment_sums_as_etherparse_does() {
        let noise: Vec<u8> =
            (0..300_000u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 11) as u8).collect();
        for data in [noise, vec![0xff; 300_000], vec![0; 300_000]] {
            for (start, len) in (0..5).flat_map(|start| {
                (0..400).chain([1460, 65535, 299_000]).map(move |len| (start, len))
            }) {
                let (bytes, seed) = (&data[start..start + len], (start * 0x3fff) as u16);
                let theirs = Sum16BitWords::new().add_2bytes(seed.to_be_bytes()).add_slice(bytes);
                assert_eq!(sum(seed, bytes), !u16::from_be(theirs.ones_complement()), "{len}");
                let words = bytes.as_chunks().0;
                assert_eq!(add_halves(words), add_with_best_vectors(words));
            }
        }
    }
}
