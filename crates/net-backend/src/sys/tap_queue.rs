//! Requests to an open queue of a TAP.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use gangway_packet::{Capabilities, MacAddress};
use libc::{c_int, c_uint};

use super::interface::check;
use crate::header::HEADER_LEN;

/// Has the TAP drop the frames for any station but `only`, or none. Frames for groups always pass.
pub(crate) fn set_filter(tun: &File, only: Option<MacAddress>) -> io::Result<()> {
    /// `struct tun_filter` of linux/if_tun.h.
    #[repr(C)]
    struct Filter {
        flags: u16,
        count: u16,
        address: [u8; 6],
    }
    const ALL_GROUPS: u16 = 1;

    let address = only.map(MacAddress::octets).unwrap_or_default();
    let filter = Filter { flags: ALL_GROUPS, count: only.is_some().into(), address };
    // SAFETY: the request reads the filter with its `count` addresses, and returns that count.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETTXFILTER, &raw const filter) })
}

/// A TAP with no owner would be anybody's to open.
pub(super) fn make_persistent(tun: &File) -> io::Result<()> {
    set(tun, libc::TUNSETOWNER, rustix::process::geteuid().as_raw())?;
    set(tun, libc::TUNSETPERSIST, 1)
}

pub(super) fn make_transient(tun: &File) -> io::Result<()> {
    set(tun, libc::TUNSETPERSIST, 0)
}

/// Whether its interface still exists, under any name and in any namespace.
pub(crate) fn has_interface(tun: &File) -> bool {
    flags(tun).is_ok()
}

pub(super) fn is_persistent(tun: &File) -> io::Result<bool> {
    Ok(flags(tun)? & libc::IFF_PERSIST != 0)
}

fn flags(tun: &File) -> io::Result<c_int> {
    let mut answer = [0_u8; size_of::<libc::ifreq>()];
    // SAFETY: the request touches one `ifreq`.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNGETIFF, answer.as_mut_ptr()) })?;
    Ok(u16::from_ne_bytes([answer[libc::IFNAMSIZ], answer[libc::IFNAMSIZ + 1]]).into())
}

fn set(tun: &File, request: libc::Ioctl, value: c_uint) -> io::Result<()> {
    // SAFETY: the requests that this file passes here take a plain number.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(value)) })
}

/// Tells the kernel what we take, and returns what it does.
pub(super) fn offer_offloads(tun: &File) -> io::Result<Capabilities> {
    // SAFETY: the request reads one `int` through the pointer.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETVNETHDRSZ, &(HEADER_LEN as c_int)) })?;
    let offer = |offloads| set(tun, libc::TUNSETOFFLOAD, offloads);
    let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    // Large UDP frames came with Linux 6.2.
    let uso = offer(tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6).is_ok();
    if !uso {
        offer(tcp)?;
    }
    Ok(Capabilities { uso, ..Capabilities::ALL })
}
