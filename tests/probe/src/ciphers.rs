//! The speed of AES-256-GCM alone, which emulation may change unequally for two implementations.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nix::sys::socket::{
    self, AddressFamily, AlgAddr, ControlMessage, MsgFlags, SockFlag, SockType, sockopt,
};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

/// Long, so that the kernel's system calls count for little.
const LEN: usize = 60 << 10;
const TAG_LEN: usize = 16;
const KEY: [u8; 32] = [1; 32];
const NONCE: [u8; 12] = [0; 12];

fn megabytes_a_second(mut encrypt: impl FnMut(&mut [u8]) -> Result<()>) -> Result<f64> {
    let (start, mut buffer, mut bytes) = (Instant::now(), vec![0; LEN + TAG_LEN], 0);
    while start.elapsed() < Duration::from_secs(1) {
        encrypt(&mut buffer)?;
        bytes += LEN;
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e6)
}

pub fn of_ring() -> Result<f64> {
    let key =
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &KEY).map_err(|error| anyhow!(error))?);
    megabytes_a_second(|buffer| {
        let nonce = Nonce::assume_unique_for_key(NONCE);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut buffer[..LEN]);
        tag.map(drop).map_err(|error| anyhow!(error))
    })
}

pub fn of_the_kernel() -> Result<f64> {
    let cipher = socket::socket(AddressFamily::Alg, SockType::SeqPacket, SockFlag::empty(), None)?;
    socket::bind(cipher.as_raw_fd(), &AlgAddr::new("aead", "gcm(aes)"))?;
    socket::setsockopt(&cipher, sockopt::AlgSetKey::default(), &KEY)?;
    let mut session = File::from(rustix::net::accept(&cipher)?);
    megabytes_a_second(|buffer| {
        let control =
            [ControlMessage::AlgSetOp(&libc::ALG_OP_ENCRYPT), ControlMessage::AlgSetIv(&NONCE)];
        let plaintext = [IoSlice::new(&buffer[..LEN])];
        socket::sendmsg::<()>(session.as_raw_fd(), &plaintext, &control, MsgFlags::empty(), None)?;
        Ok(session.read_exact(buffer)?)
    })
}
