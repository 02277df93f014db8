//! Plaintext that is easy to find in memory and easy to check.

use std::io::Read;

/// Starts every 16 bytes of a payload, so any 23 bytes that leak contain it.
pub const MARKER: &[u8] = b"PLAINTXT";

/// Numbered lines, so that data in the wrong place shows.
pub fn payload(len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 16);
    for line in 0..len.div_ceil(16) {
        bytes.extend(MARKER);
        bytes.extend((0..7).rev().map(|digit| b'a' + (line >> (4 * digit) & 15) as u8));
        bytes.push(b'\n');
    }
    bytes.truncate(len);
    bytes
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Intact,
    /// All that came was right, and then this error ended it.
    Cut(String),
    Wrong,
}

/// Reads what should be `payload(len)`.
pub fn judge(mut source: impl Read, len: usize) -> Verdict {
    let expected = payload(len);
    let (mut rest, mut buffer) = (expected.as_slice(), vec![0; 1 << 17]);
    while !rest.is_empty() {
        let count = match source.read(&mut buffer) {
            Ok(0) => return Verdict::Cut("end of stream".into()),
            Ok(count) => count,
            Err(error) => return Verdict::Cut(error.to_string()),
        };
        match rest.strip_prefix(&buffer[..count]) {
            Some(after) => rest = after,
            None => return Verdict::Wrong,
        }
    }
    Verdict::Intact
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_and_a_short_stream_are_told_apart() {
        let mut bytes = payload(1000);
        assert_eq!(judge(&bytes[..], 1000), Verdict::Intact);
        assert!(matches!(judge(&bytes[..999], 1000), Verdict::Cut(_)));
        bytes[500] ^= 1;
        assert_eq!(judge(&bytes[..999], 1000), Verdict::Wrong);
    }
}
