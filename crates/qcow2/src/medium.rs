//! What an image is kept on.

use std::io;
use std::ops::Range;

pub trait Medium: Send + Sync {
    fn size(&self) -> io::Result<u64>;

    /// A file can, and its new bytes are zeroes. A block device cannot.
    fn can_grow(&self) -> bool;

    fn grow(&self, size: u64) -> io::Result<()>;

    /// A hint that these new bytes will soon be written.
    fn reserve(&self, _range: Range<u64>) {}

    /// What lies beyond the end reads as zeroes.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn zero(&self, range: Range<u64>, may_unmap: bool) -> io::Result<()>;

    fn sync(&self) -> io::Result<()>;
}

/// Reads a table of big-endian words.
pub(crate) fn read_words(medium: &dyn Medium, offset: u64, count: usize) -> io::Result<Vec<u64>> {
    let mut bytes = vec![0; 8 * count];
    medium.read(offset, &mut bytes)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
}

pub(crate) fn write_words(medium: &dyn Medium, offset: u64, words: &[u64]) -> io::Result<()> {
    let bytes: Vec<[u8; 8]> = words.iter().map(|word| word.to_be_bytes()).collect();
    medium.write(offset, bytes.as_flattened())
}
