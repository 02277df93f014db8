//! Writes a request's status, and counts it. Each function returns the length for the used ring.

use gangway_vring::GuestBytes;

use crate::Tally;
use crate::request::{Kind, Status, Work};

#[inline]
pub(crate) fn answer(outcome: Status, mut status: GuestBytes<'_>) -> u32 {
    status.write(&[outcome as u8]) as u32
}

pub(crate) fn refuse(outcome: Status, status: GuestBytes<'_>, tally: &mut Tally) -> u32 {
    tally.errors += 1;
    answer(outcome, status)
}

#[inline]
pub(crate) fn succeed(work: &Work, status: GuestBytes<'_>, tally: &mut Tally) -> u32 {
    let written = answer(Status::Ok, status);
    match work.kind {
        Kind::Read => {
            tally.reads += 1;
            tally.read_bytes += work.len();
            return written + work.len() as u32;
        }
        Kind::Write => {
            tally.writes += 1;
            tally.written_bytes += work.len();
        }
        Kind::Flush => tally.flushes += 1,
        Kind::Discard => tally.discards += 1,
        Kind::Zero { .. } => tally.write_zeroes += 1,
    }
    written
}
