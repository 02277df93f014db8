//! The formats of images, and a guess at one that was probably not meant to be served raw.

use std::fmt::{self, Display};
use std::io;

use gangway_qcow2::Medium;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Raw,
    Qcow2,
}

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
    pub(super) fn guess(file: &dyn Medium) -> io::Result<Option<Self>> {
        let mut start = [0; 32];
        file.read(0, &mut start)?;
        let known = SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature));
        Ok(known.map(|(_, name)| Self(name)))
    }
}

impl Display for ForeignFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice =
            if self.0 == "qcow2" { "set format=qcow2" } else { "convert it with qemu-img" };
        write!(
            out,
            "looks like {}: {advice} if it is yours, or set format=raw if a guest wrote that header",
            self.0
        )
    }
}
