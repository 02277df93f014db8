//! qemu-img, as the maker and the judge of images.

use std::path::Path;

use gangway_rig::{command, run};

/// The keys of a disk on what [`make_overlay`] makes.
pub const OVERLAY: &str = "path=top.qcow2,format=qcow2,backing=base.qcow2";

#[track_caller]
pub fn qemu_img(directory: &Path, line: &str) -> String {
    run(command("qemu-img", line).current_dir(directory))
}

/// Makes top.qcow2, with these `options`, over base.qcow2, which is `raw` compressed.
pub fn make_overlay(directory: &Path, raw: &str, options: &str) {
    qemu_img(directory, &format!("convert -c -f raw -O qcow2 {raw} base.qcow2"));
    qemu_img(directory, &format!("create -f qcow2 -b base.qcow2 -F qcow2 {options} top.qcow2"));
}

/// Clusters that are merely leaked are no error, unless it must be `is_tidy`.
#[track_caller]
pub fn assert_sound(image: &Path, is_tidy: bool) {
    let output = command("qemu-img", "check -U -f qcow2").arg(image).output().unwrap();
    let is_sound = output.status.success() || output.status.code() == Some(3) && !is_tidy;
    assert!(is_sound, "{}", String::from_utf8_lossy(&output.stderr));
}

/// What a guest would read from an image of any format.
pub fn contents(image: &Path) -> Vec<u8> {
    let flat = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    run(command("qemu-img", "convert -U -O raw").arg(image).arg(flat.path()));
    std::fs::read(flat.path()).unwrap()
}
