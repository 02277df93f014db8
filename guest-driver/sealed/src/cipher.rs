//! Seals blocks so that no key and nonce are used twice, whatever the host replays.

use std::collections::HashMap;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{self, HKDF_SHA256};
use ring::rand::{self, SystemRandom};
use zeroize::Zeroizing;

use crate::{Error, Result};

const SEALS_A_KEY: u32 = if cfg!(test) { 100 } else { 1 << 24 };
const CACHED_KEYS: usize = if cfg!(test) { 4 } else { 1024 };

type Salt = [u8; 16];

/// What the tenant keeps. None of it may come from the store.
#[derive(Clone)]
pub struct Identity {
    pub key: Zeroizing<[u8; 32]>,
    pub id: [u8; 16],
    /// The disk's size.
    pub blocks: u64,
}

impl Identity {
    pub fn random(blocks: u64) -> Self {
        Self { key: random::<32>().into(), id: random(), blocks }
    }
}

fn random<const LEN: usize>() -> [u8; LEN] {
    rand::generate(&SystemRandom::new()).expect("Linux has getrandom").expose()
}

/// Names one sealing of one block. The null pointer stands for a block of zeroes.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Pointer {
    address: [u8; 5],
    counter: [u8; 3],
    salt: Salt,
    tag: [u8; 16],
}

impl Pointer {
    pub const LEN: usize = size_of::<Self>();
    pub const NULL: Self = Self { address: [0; 5], counter: [0; 3], salt: [0; 16], tag: [0; 16] };

    pub fn read(bytes: &[u8]) -> Self {
        *bytemuck::from_bytes(&bytes[..Self::LEN])
    }

    pub fn write(&self, bytes: &mut [u8]) {
        bytes[..Self::LEN].copy_from_slice(bytemuck::bytes_of(self));
    }

    pub fn address(&self) -> u64 {
        let mut bytes = [0; 8];
        bytes[..5].copy_from_slice(&self.address);
        u64::from_le_bytes(bytes)
    }

    pub fn is_null(&self) -> bool {
        self.address == [0; 5]
    }

    fn nonce(&self) -> Nonce {
        let mut nonce = [0; 12];
        nonce[..3].copy_from_slice(&self.counter);
        Nonce::assume_unique_for_key(nonce)
    }
}

/// What sealed bytes are for. It is their associated data, so that they serve for nothing else.
#[derive(Clone, Copy)]
pub enum Role {
    Label,
    Head,
    Log,
    Node { level: u8, index: u64 },
    Data(u64),
}

impl Role {
    fn associated_data(self) -> Aad<[u8; 10]> {
        let (kind, level, index) = match self {
            Self::Label => (0, 0, 0),
            Self::Head => (1, 0, 0),
            Self::Log => (2, 0, 0),
            Self::Node { level, index } => (3, level, index),
            Self::Data(index) => (4, 0, index),
        };
        let mut bytes = [kind, level, 0, 0, 0, 0, 0, 0, 0, 0];
        bytes[2..].copy_from_slice(&index.to_le_bytes());
        Aad::from(bytes)
    }

    pub fn tampered(self, pointer: &Pointer) -> Error {
        Error::Tampered { what: self.to_string(), address: pointer.address() }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label => write!(formatter, "the label"),
            Self::Head => write!(formatter, "the head"),
            Self::Log => write!(formatter, "the log"),
            Self::Node { level, index } => write!(formatter, "map node {index} of level {level}"),
            Self::Data(index) => write!(formatter, "block {index} of the disk"),
        }
    }
}

pub struct Cipher {
    identity: Identity,
    /// Drawn at random and never taken from the store, so the counter can start at 0.
    salt: Salt,
    key: LessSafeKey,
    counter: u32,
    older: HashMap<Salt, LessSafeKey>,
}

impl Cipher {
    pub fn new(identity: &Identity) -> Self {
        let salt = random();
        let key = derive(identity, &salt);
        Self { identity: identity.clone(), salt, key, counter: 0, older: HashMap::new() }
    }

    pub fn seal(&mut self, role: Role, address: u64, bytes: &mut [u8]) -> Pointer {
        if self.counter == SEALS_A_KEY {
            (self.salt, self.counter) = (random(), 0);
            self.key = derive(&self.identity, &self.salt);
        }
        let mut pointer = Pointer { salt: self.salt, ..Pointer::NULL };
        pointer.address.copy_from_slice(&address.to_le_bytes()[..5]);
        pointer.counter.copy_from_slice(&self.counter.to_le_bytes()[..3]);
        self.counter += 1;
        #[cfg(test)]
        assert!(USED.with_borrow_mut(|used| used.insert((pointer.salt, pointer.counter))));
        let tag =
            self.key.seal_in_place_separate_tag(pointer.nonce(), role.associated_data(), bytes);
        pointer.tag.copy_from_slice(tag.expect("a block is within GCM's limit").as_ref());
        pointer
    }

    pub fn open(&mut self, role: Role, pointer: &Pointer, bytes: &mut [u8]) -> Result<()> {
        let key = if pointer.salt == self.salt {
            &self.key
        } else {
            if self.older.len() > CACHED_KEYS {
                self.older.clear();
            }
            self.older.entry(pointer.salt).or_insert_with(|| derive(&self.identity, &pointer.salt))
        };
        let (nonce, tag) = (pointer.nonce(), pointer.tag.into());
        match key.open_in_place_separate_tag(nonce, role.associated_data(), tag, bytes, 0..) {
            Ok(_) => Ok(()),
            Err(_) => Err(role.tampered(pointer)),
        }
    }
}

#[cfg(test)]
thread_local! {
    /// Every test thus checks that no key and nonce seal twice, across its rollbacks and forks.
    static USED: std::cell::RefCell<std::collections::HashSet<(Salt, [u8; 3])>> = Default::default();
}

fn derive(identity: &Identity, salt: &Salt) -> LessSafeKey {
    let secret = hkdf::Salt::new(HKDF_SHA256, salt).extract(&*identity.key);
    let context: [&[u8]; 3] =
        [b"gangway sealed disk 1", &identity.id, &identity.blocks.to_le_bytes()];
    let key = secret.expand(&context, &AES_256_GCM).expect("a key is within HKDF's limit");
    LessSafeKey::new(UnboundKey::from(key))
}
