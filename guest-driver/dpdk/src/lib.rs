//! The queues of `gangway-pmd`, as `queues.h` declares them. It says what each caller must ensure.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::slice;

use gangway_pmd::{Address, Error, Port, ReceiveQueue, SendQueue};

unsafe extern "C" {
    fn gangway_report(text: *const u8, len: usize);
}

#[repr(C)]
struct Pair {
    rx: Box<ReceiveQueue>,
    tx: Box<SendQueue>,
}

#[repr(C)]
struct Piece {
    start: *const u8,
    len: u32,
    is_last: bool,
}

fn fail(error: Error) -> c_int {
    let text = error.to_string();
    // SAFETY: it only reads the text.
    unsafe { gangway_report(text.as_ptr(), text.len()) };
    -1
}

/// # Safety
///
/// `device` is a string.
unsafe fn address(device: *const c_char) -> Address {
    // SAFETY: as the caller promises.
    let device = OsStr::from_bytes(unsafe { CStr::from_ptr(device) }.to_bytes());
    device.to_str().and_then(|it| it.parse().ok()).unwrap_or(Address::Socket(device.into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gangway_identify(device: *const c_char, mac: &mut [u8; 6]) -> c_int {
    // SAFETY: it is a string.
    Port::open(&unsafe { address(device) }, 1).map_or_else(fail, |ports| {
        *mac = ports[0].mac().unwrap_or(*mac);
        0
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gangway_open(
    device: *const c_char,
    max_frame_len: usize,
    pairs: *mut Pair,
    count: u16,
) -> c_int {
    // SAFETY: it is a string.
    Port::open_queues(&unsafe { address(device) }, count, max_frame_len).map_or_else(fail, |all| {
        for (number, (rx, tx)) in all.into_iter().enumerate() {
            // SAFETY: there is room for `count`.
            unsafe { pairs.add(number).write(Pair { rx: rx.into(), tx: tx.into() }) };
        }
        0
    })
}

#[unsafe(no_mangle)]
extern "C" fn gangway_close(_: Pair) {}

#[unsafe(no_mangle)]
extern "C" fn gangway_poll(queue: &mut ReceiveQueue, lengths: &mut [u32; 32]) -> c_int {
    queue.receive().map_or_else(fail, |burst| {
        burst.lengths().zip(lengths).map(|(len, slot)| *slot = len as u32).count() as c_int
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gangway_take(
    queue: &mut ReceiveQueue,
    frames: usize,
    mut rooms: *const *mut u8,
    room_len: usize,
) {
    for mut arrival in queue.receive().into_iter().flatten().take(frames) {
        loop {
            // SAFETY: there are rooms enough for these frames, each of `room_len` bytes and unshared.
            unsafe {
                arrival.read(slice::from_raw_parts_mut(*rooms, room_len));
                rooms = rooms.add(1);
            }
            if arrival.unread() == 0 {
                break;
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gangway_send(
    queue: &mut SendQueue,
    pieces: *const Piece,
    count: usize,
) -> c_int {
    // SAFETY: there are so many pieces, and each has its length.
    let (pieces, bytes) = unsafe {
        let bytes = |piece: &Piece| slice::from_raw_parts(piece.start, piece.len as usize);
        (slice::from_raw_parts(pieces, count), bytes)
    };
    let frames = pieces.split_inclusive(|piece| piece.is_last).map(|frame| frame.iter().map(bytes));
    queue.send(frames).map_or_else(fail, |sent| sent as c_int)
}
