//! What the kernel tells, where a missing file means a missing feature.

use std::fs;
use std::path::Path;

pub fn text(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The names in a directory, sorted.
pub fn entries(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// The name of what a link points to.
pub fn target(link: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_string_lossy().into_owned())
}

/// Whether a virtio device has negotiated a feature.
pub fn has_feature(device: &str, bit: usize) -> bool {
    text(format!("{device}/features")).is_some_and(|bits| bits.as_bytes().get(bit) == Some(&b'1'))
}
