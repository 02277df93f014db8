//! The engine of a sealed disk: an encrypted disk that notices changed and replayed blocks.
//!
//! It does no I/O of its own. The caller gives it a [`Store`], which is not trusted, and perhaps a
//! [`Witness`], which is. docs/sealed-format.md has the format, and the argument for it.
//!
//! [`format()`] prepares a store once, and [`open`] gives a [`Disk`]. The [`Identity`] holds the key, and
//! must be kept where the host cannot read or change it. The [`Mode`] says how much of a rollback shows.
//!
//! ```
//! use gangway_sealed::{BLOCK_LEN, Block, Identity, MemoryStore, Mode, largest_disk, open};
//!
//! let identity = Identity::random(largest_disk(4096));
//! let mut disk = open(Box::new(MemoryStore::new(4096)), &identity, Mode::Scratch)?;
//!
//! // A write encrypts its buffer in place.
//! disk.write(&mut [(7, &mut Block([1; BLOCK_LEN]))])?;
//! disk.flush(disk.mark())?;
//!
//! let mut block = Block::ZERO;
//! disk.read(&mut [(7, &mut block)])?;
//! assert_eq!(block.0, [1; BLOCK_LEN]);
//! disk.close()?;
//! # Ok::<(), gangway_sealed::Error>(())
//! ```
//!
//! A block that fails its check gives [`Error::Tampered`], and never wrong data. An error for which
//! [`Error::is_wait`] holds means that the witness has not answered: make the same call again.

mod anchor;
mod cipher;
mod disk;
mod error;
mod geometry;
mod head;
mod label;
mod log;
mod map;
mod overlay;
mod pool;
mod setup;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod witness;

pub use anchor::Mode;
pub use cipher::Identity;
pub use disk::{Disk, Mark};
pub use error::{Error, Result};
pub use geometry::{MAX_BATCH, largest_disk};
pub use label::holds_data;
pub use setup::{Sequences, format, open, restore, sequences, verify};
pub use store::{BLOCK_LEN, Block, MemoryStore, Store};
pub use witness::{Refusal, SealedHead, Witness};
