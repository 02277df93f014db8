//! The engine of a sealed disk: an encrypted disk that notices changed and replayed blocks.
//!
//! It does no I/O of its own. The caller gives it a [`Store`], which is not trusted, and perhaps a
//! [`Witness`], which is. docs/sealed-format.md has the format, and the argument for it.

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
