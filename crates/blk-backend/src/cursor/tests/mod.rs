//! The calls that a cursor makes, case by case. `model` checks the bytes that they move.

mod guest;
mod model;

use guest::{Buffer, transfer_with};

use super::*;
use crate::store::Direct;

const MIB: u64 = 1 << 20;
const BLOCK: u64 = 4096;
const NO_TAIL: u64 = u64::MAX;

const CACHED: Geometry = Geometry {
    is_device: false,
    in_memory: false,
    on_fuse: false,
    direct: None,
    erase_len: 512,
    physical_len: 512,
};
const DIRECT: Geometry = Geometry {
    direct: Some(Direct { block_len: BLOCK, memory_alignment: 512 }),
    erase_len: BLOCK,
    ..CACHED
};

struct Case {
    cursor: Cursor,
    transfer: Box<Transfer>,
    store: Geometry,
}

impl Case {
    /// A read or a write gets one buffer, which starts a page.
    fn new(method: Method, bytes: Range<u64>, store: Geometry) -> Self {
        let transfer = match method {
            Method::Read | Method::Write => {
                transfer_with(&[Buffer { skew: 0, len: bytes.end - bytes.start }])
            }
            _ => transfer_with(&[]),
        };
        Self { cursor: Cursor::new(method, bytes, NO_TAIL), transfer, store }
    }

    fn next_call(&mut self) -> Option<Call> {
        self.cursor.next_call(&mut self.transfer, &self.store)
    }

    /// Checks that `call` is the next, and returns what the cursor makes of its `result`.
    #[track_caller]
    fn answer(&mut self, call: Call, result: Result<usize, Errno>) -> Result<(), Errno> {
        assert_eq!(self.next_call(), Some(call));
        self.cursor.record(call, result, &mut self.transfer)
    }

    /// Checks that `calls` are all that is left, if each succeeds in full.
    #[track_caller]
    fn assert_ends_with(mut self, calls: &[Call]) {
        for &call in calls {
            let count = match call {
                Call::Read { into: memory, .. } | Call::Write { from: memory, .. } => {
                    len_of(memory, &self.transfer)
                }
                _ => 0,
            };
            assert_eq!(self.answer(call, Ok(count)), Ok(()));
        }
        assert_eq!(self.next_call(), None);
    }
}

/// How many bytes the kernel would be given.
fn len_of(memory: Memory, transfer: &Transfer) -> usize {
    match memory {
        Memory::Scratch { start, end } => end - start,
        Memory::Guest { limit } => {
            let mut total = 0;
            for buffer in transfer.guest.iovecs() {
                if total + buffer.iov_len > limit {
                    return if total == 0 { limit } else { total };
                }
                total += buffer.iov_len;
            }
            total
        }
    }
}

fn guest(limit: u64) -> Memory {
    Memory::Guest { limit: limit as usize }
}

fn scratch(part: Range<u64>) -> Memory {
    Memory::Scratch { start: part.start as usize, end: part.end as usize }
}

fn read(offset: u64, into: Memory) -> Call {
    Call::Read { offset, into }
}

fn write(offset: u64, from: Memory) -> Call {
    Call::Write { offset, from }
}

fn punch_hole(offset: u64, len: u64) -> Call {
    Call::Allocate { offset, len, mode: FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE }
}

fn zero_range(offset: u64, len: u64) -> Call {
    Call::Allocate { offset, len, mode: FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE }
}

#[test]
fn an_empty_range_takes_no_call() {
    Case::new(Method::Read, 512..512, DIRECT).assert_ends_with(&[]);
}

#[test]
fn an_aligned_request_is_one_call_on_guest_memory() {
    Case::new(Method::Read, BLOCK..3 * BLOCK, DIRECT)
        .assert_ends_with(&[read(BLOCK, guest(2 * BLOCK))]);
    Case::new(Method::Write, 512..1536, CACHED).assert_ends_with(&[write(512, guest(1024))]);
}

#[test]
fn a_huge_request_is_cut_into_steps() {
    Case::new(Method::Read, 0..2 * SLICE_LEN + 512, CACHED).assert_ends_with(&[
        read(0, guest(SLICE_LEN)),
        read(SLICE_LEN, guest(SLICE_LEN)),
        read(2 * SLICE_LEN, guest(512)),
    ]);
}

#[test]
fn a_misaligned_buffer_goes_through_the_scratch_buffer_piece_by_piece() {
    let piece = Scratch::LEN as u64;
    let mut case = Case::new(Method::Write, 0..piece + BLOCK, DIRECT);
    case.transfer = transfer_with(&[Buffer { skew: 1, len: piece + BLOCK }]);
    case.assert_ends_with(&[write(0, scratch(0..piece)), write(piece, scratch(0..BLOCK))]);
}

#[test]
fn an_unaligned_read_fetches_the_blocks_around_it() {
    Case::new(Method::Read, BLOCK + 512..2 * BLOCK + 512, DIRECT)
        .assert_ends_with(&[read(BLOCK, scratch(0..2 * BLOCK))]);
}

#[test]
fn an_unaligned_write_fetches_only_the_blocks_at_its_edges() {
    Case::new(Method::Write, 512..3 * BLOCK + 512, DIRECT).assert_ends_with(&[
        read(0, scratch(0..BLOCK)),
        write(0, scratch(0..BLOCK)),
        write(BLOCK, guest(2 * BLOCK)),
        read(3 * BLOCK, scratch(0..BLOCK)),
        write(3 * BLOCK, scratch(0..BLOCK)),
    ]);
}

#[test]
fn the_last_partial_block_of_an_image_is_written_as_it_is() {
    let mut case = Case::new(Method::Write, 0..BLOCK + 512, DIRECT);
    case.cursor.tail = BLOCK;
    assert!(!case.cursor.is_in_tail());
    assert_eq!(case.answer(write(0, guest(BLOCK)), Ok(BLOCK as usize)), Ok(()));
    assert!(case.cursor.is_in_tail());
    case.assert_ends_with(&[write(BLOCK, guest(512))]);
}

#[test]
fn a_short_call_is_continued_where_it_ended() {
    let mut case = Case::new(Method::Write, 512..1536, CACHED);
    assert_eq!(case.answer(write(512, guest(1024)), Ok(100)), Ok(()));
    assert_eq!(case.transfer.guest.bytes().len(), 924);
    case.assert_ends_with(&[write(612, guest(924))]);
}

#[test]
fn a_short_call_on_the_scratch_buffer_is_continued_within_it() {
    let mut case = Case::new(Method::Read, 512..BLOCK + 512, DIRECT);
    assert_eq!(case.answer(read(0, scratch(0..2 * BLOCK)), Ok(BLOCK as usize)), Ok(()));
    case.assert_ends_with(&[read(BLOCK, scratch(BLOCK..2 * BLOCK))]);
}

#[test]
fn a_call_that_fails_or_moves_nothing_ends_the_work() {
    for (result, error) in
        [(Err(Errno::IO), Errno::IO), (Err(Errno::INVAL), Errno::INVAL), (Ok(0), Errno::NODATA)]
    {
        let mut case = Case::new(Method::Read, 0..512, CACHED);
        assert_eq!(case.answer(read(0, guest(512)), result), Err(error));
    }
    let mut case = Case::new(Method::PunchHole, 0..512, CACHED);
    assert_eq!(case.answer(punch_hole(0, 512), Err(Errno::NOSPC)), Err(Errno::NOSPC));
}

#[test]
fn zeroing_erases_whole_blocks_and_writes_the_edges() {
    Case::new(Method::PunchHole, 512..3 * BLOCK + 512, DIRECT).assert_ends_with(&[
        read(0, scratch(0..BLOCK)),
        write(0, scratch(0..BLOCK)),
        punch_hole(BLOCK, 2 * BLOCK),
        read(3 * BLOCK, scratch(0..BLOCK)),
        write(3 * BLOCK, scratch(0..BLOCK)),
    ]);
}

#[test]
fn a_discard_leaves_the_edges_alone() {
    Case::new(Method::Discard, 512..3 * BLOCK + 512, DIRECT)
        .assert_ends_with(&[Call::Discard { offset: BLOCK, len: 2 * BLOCK }]);
    Case::new(Method::Discard, 512..1024, DIRECT).assert_ends_with(&[]);
}

#[test]
fn erasing_is_cut_into_steps_only_in_memory() {
    Case::new(Method::PunchHole, 0..2 * MIB, CACHED).assert_ends_with(&[punch_hole(0, 2 * MIB)]);
    Case::new(Method::PunchHole, 0..2 * SLICE_LEN, Geometry { in_memory: true, ..CACHED })
        .assert_ends_with(&[punch_hole(0, SLICE_LEN), punch_hole(SLICE_LEN, SLICE_LEN)]);
}

#[test]
fn zeroing_falls_back_to_writing() {
    let mut case = Case::new(Method::PunchHole, 0..BLOCK, DIRECT);
    assert_eq!(case.answer(punch_hole(0, BLOCK), Err(Errno::OPNOTSUPP)), Ok(()));
    assert_eq!(case.answer(zero_range(0, BLOCK), Err(Errno::INVAL)), Ok(()));
    case.assert_ends_with(&[write(0, scratch(0..BLOCK))]);
}

#[test]
fn a_discard_falls_back_to_a_hole_and_then_to_nothing() {
    let mut case = Case::new(Method::Discard, 0..BLOCK, DIRECT);
    assert_eq!(case.answer(Call::Discard { offset: 0, len: BLOCK }, Err(Errno::INVAL)), Ok(()));
    assert_eq!(case.answer(punch_hole(0, BLOCK), Err(Errno::OPNOTSUPP)), Ok(()));
    case.assert_ends_with(&[]);
}
