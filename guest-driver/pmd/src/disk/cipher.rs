//! dm-crypt's aes-xts-plain64.

use aes::cipher::KeyInit;
use aes::{Aes128, Aes256};
use xts_mode::{Xts128, get_tweak_default};

use crate::{Error, Result};

/// The unit of virtio's addresses, and of dm-crypt's.
pub(super) const SECTOR_LEN: u64 = 512;

/// Encrypts a disk as dm-crypt does with `aes-xts-plain64`. The key is zeroed when this is dropped.
pub struct SectorCipher {
    keys: Keys,
    pub(super) sector_len: usize,
    pub(super) start: u64,
}

/// Boxed, so that moves leave no copies.
enum Keys {
    Short(Box<Xts128<Aes128>>),
    Long(Box<Xts128<Aes256>>),
}

impl SectorCipher {
    /// `key` is the volume key, of 32 or 64 bytes. `sector_len` is 512, 1024, 2048 or 4096. The
    /// encrypted data begins `start` bytes into the disk, as after a LUKS header.
    pub fn new(key: &[u8], sector_len: usize, start: u64) -> Result<Self> {
        if ![512, 1024, 2048, 4096].contains(&sector_len) || !start.is_multiple_of(SECTOR_LEN) {
            return Err(Error::Invalid("dm-crypt has no such sector size, or no such start"));
        }
        let keys = xts(key).map(Keys::Short).or_else(|| xts(key).map(Keys::Long));
        let keys = keys.ok_or(Error::Invalid("an XTS key must have 32 or 64 bytes"))?;
        Ok(Self { keys, sector_len, start })
    }

    pub(super) fn encrypt(&self, offset: u64, data: &mut [u8]) {
        for (number, sector) in self.sectors(offset, data) {
            match &self.keys {
                Keys::Short(keys) => keys.encrypt_sector(sector, get_tweak_default(number)),
                Keys::Long(keys) => keys.encrypt_sector(sector, get_tweak_default(number)),
            }
        }
    }

    pub(super) fn decrypt(&self, offset: u64, data: &mut [u8]) {
        for (number, sector) in self.sectors(offset, data) {
            match &self.keys {
                Keys::Short(keys) => keys.decrypt_sector(sector, get_tweak_default(number)),
                Keys::Long(keys) => keys.decrypt_sector(sector, get_tweak_default(number)),
            }
        }
    }

    /// dm-crypt's IV counts in 512 bytes, however long a sector is.
    fn sectors<'a>(
        &self,
        offset: u64,
        data: &'a mut [u8],
    ) -> impl Iterator<Item = (u128, &'a mut [u8])> {
        let numbers =
            (u128::from(offset / SECTOR_LEN)..).step_by(self.sector_len / SECTOR_LEN as usize);
        numbers.zip(data.chunks_exact_mut(self.sector_len))
    }
}

fn xts<C: KeyInit + aes::cipher::BlockSizeUser<BlockSize = aes::cipher::consts::U16>>(
    key: &[u8],
) -> Option<Box<Xts128<C>>> {
    let (data, tweak) = key.split_at(key.len() / 2);
    Some(Box::new(Xts128::new(C::new_from_slice(data).ok()?, C::new_from_slice(tweak).ok()?)))
}

#[test]
fn the_key_is_gone_from_memory_after_a_drop() {
    let cipher = SectorCipher::new(&[0xa7; 64], 512, 0).unwrap();
    let Keys::Long(keys) = &cipher.keys else { panic!("that key is long") };
    let (place, len) = (&raw const **keys as u64, size_of_val(&**keys));
    crate::remains::assert_erased(cipher, place, len, &[0xa7; 16]);
}
