//! Why an image cannot be used.

use std::io;
use std::path::{Path, PathBuf};

use gangway_qcow2::{Refusal, Remedy};

#[derive(Debug, thiserror::Error)]
#[error("cannot use the image {}: {cause}", path.display())]
pub struct ImageError {
    pub(super) path: PathBuf,
    pub(super) cause: Cause,
}

impl ImageError {
    /// Another process has the lock, and may be on its way out.
    pub fn is_busy(&self) -> bool {
        self.cause.is_busy()
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(self.cause.root(), Cause::Io(error) if error.kind() == io::ErrorKind::PermissionDenied)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("it is neither a file nor a block device")]
    WrongType,
    #[error("it is smaller than one sector")]
    TooSmall,
    #[error("its file system has no direct I/O, or none as fine as its clusters; set direct=off")]
    NoDirect,
    #[error("it is in use, and locked by another device or program")]
    InUse,
    #[error("it cannot be locked ({0}); set lock=off")]
    NoLocks(io::Error),
    #[error("{0}")]
    Qcow2(String),
    #[error("its backing file {0:?}: {1}")]
    Backing(PathBuf, Box<Cause>),
    #[error("no backing= allows that")]
    NotAllowed,
    #[error("the chain of backing files is longer than {0}, or runs in a circle")]
    LongChain(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Cause {
    pub(super) fn is_busy(&self) -> bool {
        matches!(self.root(), Self::InUse)
    }

    fn root(&self) -> &Self {
        if let Self::Backing(_, cause) = self { cause.root() } else { self }
    }

    pub(crate) fn at(self, path: &Path) -> ImageError {
        ImageError { path: path.to_owned(), cause: self }
    }

    /// Gives the command that helps.
    pub(super) fn of(refusal: Refusal, path: &Path) -> Self {
        let (cause, remedy) = match refusal {
            Refusal::Io(error) => return error.into(),
            Refusal::NotQcow2 => return Self::Qcow2(refusal.to_string()),
            Refusal::Unserved(cause, remedy) => (cause, remedy),
        };
        // An image may have named this path. A full one cannot pass for a flag or a protocol.
        let path = std::path::absolute(path)
            .unwrap_or_default()
            .to_string_lossy()
            .replace(char::is_control, "?");
        let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        let file = quote(&path);
        let convert = format!("`qemu-img convert -f qcow2 -O qcow2 {file} NEW`");
        let advice = match remedy {
            Remedy::Convert => format!("convert it with {convert}"),
            Remedy::Repair => {
                format!("repair it with `qemu-img check -f qcow2 -r all {file}`, or try {convert}")
            }
            Remedy::Decrypt => {
                let source = format!(
                    "driver=qcow2,encrypt.key-secret=key,file.filename={}",
                    path.replace(',', ",,")
                );
                format!(
                    "convert it with `qemu-img convert --object secret,id=key,file=KEYFILE --image-opts {} -O qcow2 NEW`",
                    quote(&source)
                )
            }
            Remedy::NameBackingFormat => {
                format!("add that with `qemu-img rebase -u -b BACKING -F FORMAT {file}`")
            }
            Remedy::DeleteSnapshots => {
                format!(
                    "set readonly=on, delete each with `qemu-img snapshot -d NAME {file}`, or use {convert}"
                )
            }
            Remedy::DeleteBitmaps => {
                format!(
                    "set readonly=on, delete each with `qemu-img bitmap --remove {file} NAME`, or use {convert}"
                )
            }
        };
        Self::Qcow2(format!("{cause}; {advice}"))
    }
}
