//! The kernel interfaces that rustix lacks: kTLS, TCP-MD5, upper-layer protocols, XDP and kexec.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Result, bail};
use rustls::{Connection, ConnectionTrafficSecrets, ProtocolVersion};

fn set_option(stream: &impl AsRawFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (pointer, len) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the kernel only reads the slice.
    match unsafe { libc::setsockopt(stream.as_raw_fd(), level, name, pointer, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn set_upper_layer(stream: &TcpStream, protocol: &str) -> io::Result<()> {
    set_option(stream, libc::SOL_TCP, libc::TCP_ULP, protocol.as_bytes())
}

/// For every IPv4 peer.
pub fn sign_with_md5(socket: &impl AsRawFd) -> io::Result<()> {
    // A struct tcp_md5sig, whose key is one zero and whose prefix is empty.
    let mut key = [0; 216];
    key[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    key[128] = 1;
    key[130..132].copy_from_slice(&1_u16.to_ne_bytes());
    set_option(socket, libc::SOL_TCP, libc::TCP_MD5SIG_EXT, &key)
}

/// Gives the kernel the keys for both directions.
pub fn start_ktls(stream: &TcpStream, connection: Connection) -> Result<()> {
    let version = match connection.protocol_version() {
        Some(ProtocolVersion::TLSv1_2) => libc::TLS_1_2_VERSION,
        _ => libc::TLS_1_3_VERSION,
    };
    let secrets = connection.dangerous_extract_secrets()?;
    set_upper_layer(stream, "tls")?;
    for (direction, (sequence, secret)) in [(libc::TLS_TX, secrets.tx), (libc::TLS_RX, secrets.rx)]
    {
        use ConnectionTrafficSecrets::*;
        let (cipher, salt_len, key, nonce) = match secret {
            Aes128Gcm { key, iv } => (libc::TLS_CIPHER_AES_GCM_128, 4, key, iv),
            Aes256Gcm { key, iv } => (libc::TLS_CIPHER_AES_GCM_256, 4, key, iv),
            Chacha20Poly1305 { key, iv } => (libc::TLS_CIPHER_CHACHA20_POLY1305, 0, key, iv),
            _ => bail!("an unknown cipher"),
        };
        let (salt, iv) = nonce.as_ref().split_at(salt_len);
        let header = [version, cipher].map(u16::to_ne_bytes);
        let info = [header.as_flattened(), iv, key.as_ref(), salt, &sequence.to_be_bytes()];
        set_option(stream, libc::SOL_TLS, direction, &info.concat())?;
    }
    Ok(())
}

// From linux/bpf.h.
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const XDP_FLAGS_DRV_MODE: u32 = 4;
const XDP_PASS: u32 = 2;
const SET_R0: u32 = 0xb7;
const EXIT: u32 = 0x95;

/// Two 32-bit fields of an attribute or an instruction.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn bpf(command: i32, attributes: &[u64]) -> io::Result<OwnedFd> {
    let (pointer, len) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: for the two commands in this file, the kernel only reads our memory.
    match unsafe { libc::syscall(libc::SYS_bpf, command, pointer, len) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: both return a new descriptor.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}

/// Has the driver run a program that passes every frame, until the link is dropped.
pub fn attach_xdp(interface: u32) -> io::Result<OwnedFd> {
    let (code, licence) = ([pair(SET_R0, XDP_PASS), pair(EXIT, 0)], c"Apache-2.0");
    let kind = pair(PROG_TYPE_XDP, code.len() as u32);
    let program = bpf(PROG_LOAD, &[kind, code.as_ptr() as u64, licence.as_ptr() as u64])?;
    let ends = pair(program.as_raw_fd() as u32, interface);
    bpf(LINK_CREATE, &[ends, pair(ATTACH_XDP, XDP_FLAGS_DRV_MODE)])
}

/// Readies a kernel for the next kexec, or with `on_crash` for the next panic.
pub fn load_kernel(
    kernel: &File,
    initramfs: &File,
    parameters: &CStr,
    on_crash: bool,
) -> io::Result<()> {
    let flags = if on_crash { libc::KEXEC_FILE_ON_CRASH as libc::c_ulong } else { 0 };
    let (kernel, initramfs, text) =
        (kernel.as_raw_fd(), initramfs.as_raw_fd(), parameters.to_bytes_with_nul());
    // SAFETY: the kernel only reads the slice.
    match unsafe {
        libc::syscall(
            libc::SYS_kexec_file_load,
            kernel,
            initramfs,
            text.len(),
            text.as_ptr(),
            flags,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Starts the kernel that was loaded, and returns only if that fails.
pub fn kexec() -> io::Error {
    // SAFETY: it takes no pointer.
    unsafe { libc::reboot(libc::RB_KEXEC) };
    io::Error::last_os_error()
}
