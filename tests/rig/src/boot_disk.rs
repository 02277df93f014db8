//! A disk from which firmware boots the stock guest.

use std::fs::{self, File};
use std::path::Path;

use crate::qemu::{BOUNCING, PARAMETERS};
use crate::{Image, command, run};

const SYSTEMD_BOOT: &str = "/usr/lib/systemd/boot/efi/systemd-bootx64.efi";

/// One FAT file system, with SYSLINUX for SeaBIOS and systemd-boot for OVMF.
pub fn make_boot_disk(path: &Path) {
    let tree = tempfile::tempdir().expect("no temporary directory");
    let [kernel, initramfs] = Image::Stock.kernel_and_initramfs();
    let parameters = format!("{PARAMETERS} {}", BOUNCING);
    let read = |path: &Path| fs::read(path).unwrap_or_else(|_| panic!("{path:?} is missing"));
    let files = [
        ("linux", read(&kernel)),
        ("initrd", read(&initramfs)),
        ("syslinux.cfg", format!("default linux initrd=initrd {parameters}\n").into()),
        ("EFI/BOOT/BOOTX64.EFI", read(Path::new(SYSTEMD_BOOT))),
        (
            "loader/entries/a.conf",
            format!("linux /linux\ninitrd /initrd\noptions {parameters}\n").into(),
        ),
    ];
    let len: usize = files.iter().map(|(_, bytes)| bytes.len()).sum();
    for (name, bytes) in files {
        let file = tree.path().join(name);
        let parent = file.parent().expect("it is in the tree");
        fs::create_dir_all(parent).and_then(|()| fs::write(&file, bytes)).expect("no room");
    }
    let len = (len as u64 + (8 << 20)).next_multiple_of(1 << 20);
    File::create(path).and_then(|image| image.set_len(len)).expect("no room for an image");
    run(command("mformat", "-i").arg(path));
    let mut copy = command("mcopy", "-s -i");
    copy.arg(path).args(["linux", "initrd", "syslinux.cfg", "EFI", "loader", "::"]);
    run(copy.current_dir(&tree));
    run(command("syslinux", "--install").arg(path));
}
