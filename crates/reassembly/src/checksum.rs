//! The Internet checksum (RFC 1071).

use etherparse::checksum::Sum16BitWords;

/// The folded one's-complement sum of `bytes`, added to `seed`. Intact data sums to `INTACT`.
pub(crate) fn sum(seed: u16, bytes: &[u8]) -> u16 {
    let total = Sum16BitWords::new().add_2bytes(seed.to_be_bytes()).add_slice(bytes);
    !u16::from_be(total.ones_complement())
}

pub(crate) const INTACT: u16 = 0xffff;

/// Completes a [`Partial`](crate::Checksum::Partial) checksum, if its field is inside the frame.
pub fn finish_checksum(frame: &mut [u8], start: u16, offset: u16) {
    let Some(covered) = frame.get_mut(start.into()..) else { return };
    // To UDP a zero means no checksum, and its other spelling is as good for TCP.
    let checksum = match !sum(0, covered) {
        0 => 0xffff,
        other => other,
    };
    if let Some(field) = covered.get_mut(offset.into()..).and_then(<[u8]>::first_chunk_mut) {
        *field = checksum.to_be_bytes();
    }
}
