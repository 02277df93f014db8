use std::io;

use crate::witness::Refusal;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the store failed: {0}")]
    Store(#[from] io::Error),
    #[error("{what}, at block {address} of the store, was changed or replayed")]
    Tampered { what: String, address: u64 },
    #[error(
        "the store was rolled back: it is at sequence number {store}, and the witness at {witness}"
    )]
    RolledBack { store: u64, witness: u64 },
    #[error("both copies of the head were changed")]
    NoHead,
    #[error("this is not a sealed disk")]
    NotSealed,
    #[error("this sealed disk has format version {0}, which takes a newer gangway-guest")]
    Version(u32),
    #[error("the key is for another disk")]
    OtherDisk,
    #[error("the key is wrong, or the disk's label was changed")]
    WrongKey,
    #[error("the store has {has} bytes, and needs {needs}")]
    TooSmall { has: u64, needs: u64 },
    #[error("the store is at sequence number {0}, which is not the one that was accepted")]
    NotAccepted(u64),
    #[error(transparent)]
    Witness(#[from] Refusal),
    #[error("the disk has stopped, because {0}")]
    Stopped(String),
    #[error("a request is too long, or not within the disk")]
    OutOfRange,
}

impl Error {
    /// The request has changed none of its buffers, and should be made again.
    pub fn is_wait(&self) -> bool {
        matches!(self, Self::Witness(Refusal::Unreachable(_)))
    }
}
