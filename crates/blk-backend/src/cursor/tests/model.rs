//! Random requests on a store that is strict about alignment and transfers short, against a model
//! that does each request as one copy or fill.

use std::ops::Range;

use gangway_poll::{Call, Memory, Scratch, Transfer};
use gangway_vring::Lease;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::guest::{Buffer, transfer_with};
use super::{BLOCK, CACHED, DIRECT, NO_TAIL, len_of};
use crate::SECTOR_LEN;
use crate::cursor::{Cursor, Method};
use crate::store::{Direct, Geometry};

const SEEDS: u64 = 3000;
/// Far more than any of these requests takes.
const MAX_CALLS: usize = 1000;
const METHODS: [Method; 7] = [
    Method::Read,
    Method::Write,
    Method::PunchHole,
    Method::ZeroRange,
    Method::WriteZeroes,
    Method::Discard,
    Method::DiscardByHole,
];
const STORES: [Geometry; 5] = [
    CACHED,
    Geometry { erase_len: BLOCK, ..CACHED },
    DIRECT,
    Geometry { direct: Some(Direct { block_len: BLOCK, memory_alignment: 4096 }), ..DIRECT },
    Geometry { direct: Some(Direct { block_len: 512, memory_alignment: 512 }), ..CACHED },
];

struct Random(fastrand::Rng);

impl Random {
    fn below(&mut self, end: u64) -> u64 {
        self.0.u64(..end)
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len() as u64) as usize]
    }

    fn bytes(&mut self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.0.fill(&mut bytes);
        bytes
    }

    /// Whole sectors of an image. Many ranges reach its end, or begin with a block.
    fn range(&mut self, image_len: u64) -> Range<u64> {
        let unit = *self.pick(&[SECTOR_LEN, BLOCK]);
        let start = self.below(image_len) / unit * unit;
        let end = (start + 1 + self.below(image_len - start)).next_multiple_of(SECTOR_LEN);
        start..*self.pick(&[end, end, image_len])
    }

    /// Up to four buffers, of `len` bytes in all.
    fn buffers(&mut self, mut len: u64) -> Vec<Buffer> {
        let unit = *self.pick(&[1, SECTOR_LEN, BLOCK]);
        let mut buffers = Vec::new();
        while len > 0 {
            let part = match buffers.len() {
                3 => len,
                _ => (1 + self.below(2 * len)).next_multiple_of(unit).min(len),
            };
            buffers.push(Buffer { skew: *self.pick(&[0, 0, 0, 512, 1]), len: part });
            len -= part;
        }
        buffers
    }
}

struct Store<'a> {
    bytes: Vec<u8>,
    geometry: &'a Geometry,
    can_punch: bool,
    can_zero: bool,
    can_discard: bool,
    random: Random,
}

impl Store<'_> {
    /// A call in the tail goes through the cache.
    fn call(&mut self, call: Call, in_tail: bool, transfer: &mut Transfer) -> Result<usize, Errno> {
        let direct = self.geometry.direct.filter(|_| !in_tail);
        match call {
            Call::Read { offset, into } => {
                let part = self.grant(offset, into, direct, transfer);
                let bytes = &self.bytes[part];
                let (mut guest, scratch) = transfer.both_memories();
                match into {
                    Memory::Guest { .. } => assert_eq!(guest.write(bytes), bytes.len()),
                    Memory::Scratch { start, .. } => {
                        scratch[start..][..bytes.len()].copy_from_slice(bytes);
                    }
                }
                Ok(bytes.len())
            }
            Call::Write { offset, from } => {
                let part = self.grant(offset, from, direct, transfer);
                let bytes = &mut self.bytes[part];
                let (mut guest, scratch) = transfer.both_memories();
                match from {
                    Memory::Guest { .. } => assert_eq!(guest.read(bytes), bytes.len()),
                    Memory::Scratch { start, .. } => {
                        bytes.copy_from_slice(&scratch[start..][..bytes.len()]);
                    }
                }
                Ok(bytes.len())
            }
            Call::Allocate { offset, len, mode } if mode.contains(FallocateFlags::PUNCH_HOLE) => {
                self.erase(offset..offset + len, self.can_punch)
            }
            Call::Allocate { offset, len, .. } => self.erase(offset..offset + len, self.can_zero),
            Call::Discard { offset, len } => self.erase(offset..offset + len, self.can_discard),
            Call::Sync => panic!("a cursor never syncs"),
        }
    }

    /// Checks a read or a write, and chooses the bytes of the image that it gets to move.
    fn grant(
        &mut self,
        offset: u64,
        memory: Memory,
        direct: Option<Direct>,
        transfer: &Transfer,
    ) -> Range<usize> {
        let len = len_of(memory, transfer) as u64;
        assert!(len > 0 && offset + len <= self.bytes.len() as u64, "{len} bytes at {offset}");
        let unit = direct.map_or(1, |direct| direct.block_len);
        assert_eq!([offset % unit, len % unit], [0, 0], "{len} bytes at {offset}");
        if let Some(direct) = direct {
            assert_aligned(memory, direct, transfer);
        }
        let short = (1 + self.random.below(len)).next_multiple_of(unit);
        let count = *self.random.pick(&[len, len, short]);
        offset as usize..(offset + count) as usize
    }

    fn erase(&mut self, range: Range<u64>, is_supported: bool) -> Result<usize, Errno> {
        let unit = self.geometry.erase_len;
        assert!(!range.is_empty());
        assert_eq!([range.start % unit, range.end % unit], [0, 0], "erasing {range:?}");
        if !is_supported {
            return Err(Errno::OPNOTSUPP);
        }
        self.bytes[range.start as usize..range.end as usize].fill(0);
        Ok(0)
    }
}

fn assert_aligned(memory: Memory, direct: Direct, transfer: &Transfer) {
    if let Memory::Scratch { start, .. } = memory {
        assert_eq!(start % direct.memory_alignment, 0, "{memory:?}");
        return;
    }
    let mut left = len_of(memory, transfer);
    let mut buffers = transfer.guest.iovecs().iter();
    while left > 0 {
        let buffer = buffers.next().unwrap();
        let len = buffer.iov_len.min(left);
        assert_eq!(buffer.iov_base.addr() % direct.memory_alignment, 0, "a buffer's address");
        assert_eq!(len as u64 % direct.block_len, 0, "a buffer's length");
        left -= len;
    }
}

/// The model: does to `image` and `payload` what the request should.
fn apply(method: Method, range: Range<u64>, store: &Store, image: &mut [u8], payload: &mut [u8]) {
    let (start, end) = (range.start as usize, range.end as usize);
    match method {
        Method::Read => payload.copy_from_slice(&image[start..end]),
        Method::Write => image[start..end].copy_from_slice(payload),
        Method::PunchHole | Method::ZeroRange | Method::WriteZeroes => image[start..end].fill(0),
        Method::Discard | Method::DiscardByHole => {
            let unit = store.geometry.erase_len as usize;
            let whole_blocks = start.next_multiple_of(unit)..end / unit * unit;
            let is_able = store.can_punch || (method == Method::Discard && store.can_discard);
            if is_able && !whole_blocks.is_empty() {
                image[whole_blocks].fill(0);
            }
        }
    }
}

fn check(seed: u64) {
    let mut random = Random(fastrand::Rng::with_seed(seed));
    let geometry = random.pick(&STORES);
    let method = *random.pick(&METHODS);
    let most_len = *random.pick(&[4 * BLOCK, 3 * Scratch::LEN as u64]);
    let image_len = (1 + random.below(most_len)).next_multiple_of(SECTOR_LEN);
    let range = random.range(image_len);
    let has_payload = matches!(method, Method::Read | Method::Write);
    let payload_len = if has_payload { range.end - range.start } else { 0 };
    let buffers = random.buffers(payload_len);
    // The last of these lines names the case that has failed.
    println!("seed {seed}: {method:?} {range:?} of {image_len} bytes, {buffers:?}");

    let mut image = random.bytes(image_len);
    let mut payload = random.bytes(payload_len);
    let mut transfer = transfer_with(&buffers);
    transfer.guest.bytes().write(&payload);
    // An earlier request would have left bytes there.
    transfer.both_memories().1.fill(0xee);
    // The cursor uses up the transfer's lease.
    let mut guest = Lease::default();
    guest.hold(transfer.guest.bytes());
    let [can_punch, can_zero, can_discard] = [(); 3].map(|()| random.below(2) == 0);
    let mut store =
        Store { bytes: image.clone(), geometry, can_punch, can_zero, can_discard, random };

    let tail = geometry.coarse_block_len().map_or(NO_TAIL, |block| image_len / block * block);
    let mut cursor = Cursor::new(method, range.clone(), tail);
    let mut calls = 0;
    while let Some(call) = cursor.next_call(&mut transfer, geometry) {
        let result = store.call(call, cursor.is_in_tail(), &mut transfer);
        assert_eq!(cursor.record(call, result, &mut transfer), Ok(()));
        calls += 1;
        assert!(calls < MAX_CALLS, "the cursor does not end");
    }

    apply(method, range, &store, &mut image, &mut payload);
    assert!(store.bytes == image, "the image differs from the model's");
    let mut in_guest = vec![0; payload.len()];
    guest.bytes().read(&mut in_guest);
    assert!(in_guest == payload, "the guest's buffers differ from the model's");
}

#[test]
fn any_request_moves_the_bytes_that_one_plain_copy_would() {
    for seed in 0..SEEDS {
        check(seed);
    }
}
