//! Spots an image that was probably not meant to be served raw.

use std::fmt::{self, Display};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const SIGNATURES: [(&[u8], &str); 5] = [
    (b"QFI\xfb", "qcow2"),
    (b"KDMV", "VMDK"),
    (b"COWD", "VMDK"),
    (b"# Disk DescriptorFile", "VMDK"),
    (b"vhdxfile", "VHDX"),
];

/// A guest can write any header into its own disk, so this is a guess.
#[derive(Clone, Copy)]
pub(super) struct ForeignFormat(&'static str);

impl ForeignFormat {
    pub(super) fn guess(file: &File) -> io::Result<Option<Self>> {
        let mut start = [0; 32];
        file.read_exact_at(&mut start, 0)?;
        let known = SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature));
        Ok(known.map(|(_, name)| Self(name)))
    }
}

impl Display for ForeignFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "looks like {}, and only raw images are served: convert it with qemu-img if it is \
             yours, or set format=raw if a guest wrote that header",
            self.0
        )
    }
}
