//! One direction's key, and what it does to a payload: AES-GCM as in RFC 4106.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use zeroize::Zeroizing;

use super::replay::Window;
use crate::{Error, Result};

const SALT_LEN: usize = 4;
/// The SPI, the sequence number and the IV.
const HEADER_LEN: usize = 16;
const TRAILER_LEN: usize = 2;
const TAG_LEN: usize = 16;
/// For a payload that needs no padding.
pub(super) const OVERHEAD: usize = HEADER_LEN + TRAILER_LEN + TAG_LEN;

/// Each association gets 2^32 IVs of its own, so a process repeats no nonce even if it is given a key
/// twice. The random start keeps it clear of other processes.
static NEXT_IV: LazyLock<Option<AtomicU64>> = LazyLock::new(|| {
    let start = ring::rand::generate(&ring::rand::SystemRandom::new()).ok()?;
    Some(u64::from_ne_bytes(start.expose()).into())
});

/// A security association: the SPI and key of one direction. The key is zeroed when this is dropped.
pub struct Association {
    pub(super) spi: u32,
    /// Boxed, so that moves leave no copies.
    secret: Box<Secret>,
    first_iv: u64,
    pub(super) sent: u32,
    window: Window,
}

struct Secret {
    key: LessSafeKey,
    salt: Zeroizing<[u8; SALT_LEN]>,
}

/// `ring` leaves its key schedule behind, so another takes its place.
impl Drop for Secret {
    fn drop(&mut self) {
        if let Ok(blank) = UnboundKey::new(&AES_256_GCM, &[0; 32]) {
            self.key = LessSafeKey::new(blank);
        }
        std::hint::black_box(self);
    }
}

impl Association {
    /// `key` is as for `rfc4106(gcm(aes))` in `ip xfrm`: an AES key of 16 or 32 bytes, and 4 of salt.
    pub fn new(spi: u32, key: &[u8]) -> Result<Self> {
        let invalid = || Error::Invalid("an ESP key must have 20 or 36 bytes");
        let (key, salt) = key.split_last_chunk().ok_or_else(invalid)?;
        let algorithm = if key.len() == 16 { &AES_128_GCM } else { &AES_256_GCM };
        let key = LessSafeKey::new(UnboundKey::new(algorithm, key).map_err(|_| invalid())?);
        let ivs = NEXT_IV.as_ref().ok_or(Error::Invalid("this system has no random numbers"))?;
        Ok(Self {
            spi,
            secret: Box::new(Secret { key, salt: Zeroizing::new(*salt) }),
            first_iv: ivs.fetch_add(1 << 32, Relaxed),
            sent: 0,
            window: Window::NEW,
        })
    }

    /// Returns the nonce and the additional data.
    fn inputs(&self, header: &[u8; HEADER_LEN]) -> (Nonce, Aad<[u8; 8]>) {
        let nonce = std::array::from_fn(|at| match at {
            ..SALT_LEN => self.secret.salt[at],
            _ => header[at + 8 - SALT_LEN],
        });
        (Nonce::assume_unique_for_key(nonce), Aad::from(std::array::from_fn(|at| header[at])))
    }

    /// Builds an ESP packet at the start of `room`, and returns its length.
    pub(super) fn seal(&mut self, protocol: u8, payload: &[u8], room: &mut [u8]) -> Result<usize> {
        let too_long = || Error::Invalid("a packet is longer than the MTU");
        let body_len = (payload.len() + TRAILER_LEN).next_multiple_of(4);
        let (header, rest) = room.split_first_chunk_mut().ok_or_else(too_long)?;
        let rest = rest.get_mut(..body_len + TAG_LEN).ok_or_else(too_long)?;
        let (body, tag) = rest.split_at_mut(body_len);

        self.sent = self.sent.checked_add(1).ok_or(Error::KeyExhausted)?;
        let iv = self.first_iv.wrapping_add(self.sent.into());
        *header = (u128::from(self.spi) << 96 | u128::from(self.sent) << 64 | u128::from(iv))
            .to_be_bytes();
        let padding = body_len - TRAILER_LEN - payload.len();
        body[..payload.len()].copy_from_slice(payload);
        body[payload.len()..][..padding].copy_from_slice(&[1, 2, 3][..padding]);
        body[body_len - TRAILER_LEN..].copy_from_slice(&[padding as u8, protocol]);
        let (nonce, data) = self.inputs(header);
        let proof = self.secret.key.seal_in_place_separate_tag(nonce, data, body);
        tag.copy_from_slice(proof.map_err(|_| too_long())?.as_ref());
        Ok(HEADER_LEN + body_len + TAG_LEN)
    }

    /// Replaces an authentic, fresh ESP packet by its payload. Returns the protocol and length of that.
    pub(super) fn open(&mut self, packet: &mut [u8]) -> Option<(u8, usize)> {
        let header = *packet.first_chunk()?;
        let fields = u128::from_be_bytes(header);
        let (spi, number) = ((fields >> 96) as u32, (fields >> 64) as u32);
        if spi != self.spi || !self.window.is_fresh(number) {
            return None;
        }
        let (nonce, data) = self.inputs(&header);
        let body = self.secret.key.open_within(nonce, data, packet, HEADER_LEN..).ok()?;
        self.window.record(number);
        let (padded, &[padding, protocol]) = body.split_last_chunk()?;
        Some((protocol, padded.len().checked_sub(padding.into())?))
    }
}

#[test]
fn the_key_is_gone_from_memory_after_a_drop() {
    let association = Association::new(1, &[0xa7; 20]).unwrap();
    let (place, len) = (&raw const *association.secret as u64, size_of::<Secret>());
    crate::remains::assert_erased(association, place, len, &[0xa7; 4]);
}
