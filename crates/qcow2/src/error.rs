//! Why an image is not served.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it is not a qcow2 image")]
    NotQcow2,
    #[error("{0}")]
    Unserved(&'static str, Remedy),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What `qemu-img` can do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    Convert,
    Decrypt,
    Repair,
    NameBackingFormat,
    DeleteSnapshots,
    DeleteBitmaps,
}

pub(crate) fn require(condition: bool, cause: &'static str, remedy: Remedy) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(Refusal::Unserved(cause, remedy)) }
}

/// For damage that shows only under a request.
pub(crate) fn damage() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the image is damaged")
}
