//! Lets a test see what a value leaves behind in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// `secret` must be among the `len` bytes at `place` while `owner` lives, and not afterwards.
pub(crate) fn assert_erased<T>(owner: T, place: u64, len: usize, secret: &[u8]) {
    let (memory, mut copy) = (File::open("/proc/self/mem").unwrap(), vec![0; len]);
    let mut is_there = || {
        memory.read_exact_at(&mut copy, place).unwrap();
        copy.windows(secret.len()).any(|bytes| bytes == secret)
    };
    assert!(is_there());
    drop(std::hint::black_box(owner));
    assert!(!is_there());
}
