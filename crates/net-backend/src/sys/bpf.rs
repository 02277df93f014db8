//! The XDP program that hands a NIC's frames to our sockets. It is five instructions, so it is
//! spelled out here, and needs neither a compiler nor a loader.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

// From linux/bpf.h.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const PSEUDO_MAP_FD: u8 = 1;
const FUNC_REDIRECT_MAP: i32 = 51;
const XDP_PASS: i32 = 2;
/// The offset of `rx_queue_index` in `struct xdp_md`.
const RX_QUEUE_INDEX: i16 = 16;

/// The kernel detaches the program when this is dropped, or when the process ends in any way.
pub(super) struct Redirect {
    sockets: OwnedFd,
    _link: OwnedFd,
}

impl Redirect {
    /// Frames of a queue that has no socket go to the host, as before.
    pub(super) fn attach(interface: u32, queues: u32) -> io::Result<Self> {
        // SAFETY: no field is a pointer, and the command returns a new file.
        let sockets = unsafe { open(MAP_CREATE, &[pair(MAP_TYPE_XSKMAP, 4), pair(4, queues)]) }?;
        // return bpf_redirect_map(&sockets, context->rx_queue_index, XDP_PASS);
        let program = [
            instruction(0x61, [2, 1], RX_QUEUE_INDEX, 0),
            instruction(0x18, [1, PSEUDO_MAP_FD], 0, sockets.as_raw_fd()),
            instruction(0, [0, 0], 0, 0),
            instruction(0xb7, [3, 0], 0, XDP_PASS),
            instruction(0x85, [0, 0], 0, FUNC_REDIRECT_MAP),
            instruction(0x95, [0, 0], 0, 0),
        ];
        let (kind, licence) = (pair(PROG_TYPE_XDP, program.len() as u32), c"Apache-2.0");
        // SAFETY: the kernel only reads through the two pointers, and returns a new file.
        let program =
            unsafe { open(PROG_LOAD, &[kind, program.as_ptr() as u64, licence.as_ptr() as u64]) }?;
        let target = pair(program.as_raw_fd() as u32, interface);
        // SAFETY: as for the map.
        let link = unsafe { open(LINK_CREATE, &[target, pair(ATTACH_TYPE_XDP, 0)]) }?;
        Ok(Self { sockets, _link: link })
    }

    pub(super) fn route(&self, queue: u32, socket: &impl AsRawFd) -> io::Result<()> {
        let (map, socket) = (pair(self.sockets.as_raw_fd() as u32, 0), socket.as_raw_fd());
        let attributes = [map, &raw const queue as u64, &raw const socket as u64];
        // SAFETY: the kernel reads four bytes through each pointer.
        unsafe { bpf(MAP_UPDATE_ELEM, &attributes) }.map(drop)
    }
}

/// Two 32-bit fields of `union bpf_attr`, as they lie on a little-endian machine.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn instruction(opcode: u8, [destination, source]: [u8; 2], offset: i16, immediate: i32) -> u64 {
    let [low, high] = offset.to_le_bytes();
    pair(u32::from_le_bytes([opcode, source << 4 | destination, low, high]), immediate as u32)
}

/// # Safety
///
/// Every field of `attributes` that `command` takes for a pointer must be valid for that use.
unsafe fn bpf(command: u32, attributes: &[u64]) -> io::Result<RawFd> {
    // SAFETY: the kernel takes the fields that we leave out for zero. The caller vouches for the rest.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
    };
    super::interface::check(result as RawFd).map(|()| result as RawFd)
}

/// # Safety
///
/// As for [`bpf`], and `command` must return a new file.
unsafe fn open(command: u32, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for both.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}
