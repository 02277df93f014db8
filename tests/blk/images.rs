//! Locks on images, and images that are not raw.

use std::fs;
use std::path::Path;

use gangway_rig::{Process, command, run};

use crate::support::*;

fn qemu_complains(directory: &Path, line: &str) -> bool {
    let (program, arguments) = line.split_once(' ').unwrap();
    let output = command(program, arguments).current_dir(directory).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || message.contains("lock"), "{line}: {message}");
    !output.status.success()
}

#[test]
fn others_can_share_only_an_image_that_nobody_writes() {
    for (keys, is_written) in [("", true), (",readonly=on", false)] {
        let host = Host::start(&format!("--blk socket=disk.sock,path=disk.img{keys}"));
        let directory = host.directory.path();
        assert!(qemu_complains(directory, "qemu-io -f raw -c flush disk.img"));
        assert!(qemu_complains(directory, "qemu-img resize -f raw disk.img 16M"));
        assert!(qemu_complains(directory, "qemu-img create -f raw disk.img 1M"));
        let copy = "qemu-img convert -f raw disk.img copy.img";
        assert_eq!(qemu_complains(directory, copy), is_written);
        assert_refused(directory, "serve --blk socket=b,path=disk.img", "in use");
        assert!(fs::read(host.path("disk.img")).unwrap() == image());

        let reader = format!("--blk socket=b,path={},readonly=on", host.path("disk.img").display());
        match is_written {
            true => assert_refused(directory, &format!("serve {reader}"), "in use"),
            false => assert!(Disk::connect(&Host::start(&reader), "b").read(0, 512).is_ok()),
        }
    }
}

#[test]
fn an_image_that_qemu_has_open_is_refused_until_it_is_closed() {
    let directory = scratch();
    let arguments =
        "-nodefaults -display none -S -drive file=disk.img,format=raw,if=virtio -qmp stdio";
    let mut qemu =
        Process::spawn(command("qemu-system-x86_64", arguments), directory.path(), "qemu");
    qemu.say(r#"{"execute": "qmp_capabilities"}"#);
    qemu.hear_until("return");
    for keys in ["", ",readonly=on"] {
        assert_refused(
            directory.path(),
            &format!("serve --blk socket=a,path=disk.img{keys}"),
            "in use",
        );
    }
    drop(qemu);
    Disk::connect(&Host::start_in(directory, "--blk socket=a,path=disk.img"), "a").assert_works();
}

#[test]
fn two_devices_share_an_image_only_without_locks() {
    let directory = scratch();
    fs::hard_link(directory.path().join("disk.img"), directory.path().join("alias.img")).unwrap();
    let both =
        |keys| format!("--blk socket=a,path=disk.img{keys} --blk socket=b,path=alias.img{keys}");
    assert_refused(directory.path(), &format!("serve {}", both("")), "alias.img is used twice");
    let host = Host::start_in(directory, &both(",lock=off"));
    assert_eq!(Disk::connect(&host, "a").write(0, &[7; 512]), OK);
    assert_eq!(Disk::connect(&host, "b").read(0, 512), Ok(vec![7; 512]));
}

#[test]
fn a_foreign_header_is_served_raw_with_a_warning_and_fails_the_check() {
    for (format, name) in [("qcow2", "qcow2"), ("vmdk", "VMDK"), ("vhdx", "VHDX")] {
        let directory = scratch();
        run(command("qemu-img", &format!("create -f {format} disk.img 1G")).current_dir(&directory));
        let bytes = fs::read(directory.path().join("disk.img")).unwrap();
        let host = Host::start_in(
            directory,
            "--blk socket=a,path=disk.img,readonly=on --blk socket=b,path=disk.img,readonly=on,format=raw",
        );
        assert_eq!(Disk::connect(&host, "a").read(0, 512).unwrap(), bytes[..512]);
        let (log, complaint) = (host.process.log(), format!("disk.img looks like {name}"));
        assert!(log.contains(&format!("a: {complaint}")) && !log.contains("b: disk.img"), "{log}");

        let check = "check --blk socket=a,path=disk.img";
        assert_refused(host.directory.path(), check, &complaint);
        run(command(BINARY, &format!("{check},format=raw")).current_dir(&host.directory));
    }
}
