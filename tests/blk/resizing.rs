//! `gangway resize`. The notice to the guest is tested with Linux.

use std::fs::{self, File};

use gangway_rig::{command, run};

use super::{SECTORS, each_engine, serve};
use crate::support::*;

fn capacity(disk: &mut Disk) -> u64 {
    u64::from_le_bytes(disk.connection.config(8).unwrap().try_into().unwrap())
}

#[test]
fn a_file_grows_under_a_running_queue() {
    each_engine(|host| {
        let mut disk = Disk::connect(host, "disk.sock");
        assert_eq!(disk.write(SECTORS, &[7; 512]), IO_ERROR);
        assert!(host.control("resize", "disk 16M").starts_with("disk has 16777216 bytes"));
        assert_eq!(capacity(&mut disk), 2 * SECTORS);
        assert_eq!(disk.write(2 * SECTORS - 1, &[7; 512]), OK);
        assert_eq!(disk.write(2 * SECTORS, &[7; 512]), IO_ERROR);
        let expected = [image(), vec![0; IMAGE_LEN - 512], vec![7; 512]].concat();
        assert!(fs::read(host.path("disk.img")).unwrap() == expected);
    });
}

#[test]
fn a_disk_does_not_follow_a_file_that_was_cut_short() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img");
    fs::write(host.path("disk.img"), [0; 4096]).unwrap();
    let mut resize = gangway_rig::command(BINARY, "resize --control control.sock disk");
    let complaint = resize.current_dir(host.directory.path()).output().unwrap().stderr;
    assert!(String::from_utf8(complaint).unwrap().contains(&IMAGE_LEN.to_string()));
    assert_eq!(capacity(&mut Disk::connect(&host, "disk.sock")), SECTORS);
}

#[test]
fn a_block_device_is_grown_by_its_owner_and_then_measured() {
    let backing = scratch();
    let file = backing.path().join("disk.img");
    let device = LoopDevice::new(&file, 4096);
    let host = serve(&device.0, "");
    let mut disk = Disk::connect(&host, "disk.sock");
    assert_refused(host.directory.path(), "resize --control control.sock disk 16M", "give no size");

    File::options().write(true).open(&file).unwrap().set_len(2 * IMAGE_LEN as u64).unwrap();
    run(command("losetup", "--set-capacity").arg(&device.0));
    host.control("resize", "disk");
    assert_eq!(capacity(&mut disk), 2 * SECTORS);
    assert_eq!(disk.write(2 * SECTORS - 1, &[7; 512]), OK);
    assert_eq!(disk.read(2 * SECTORS - 2, 1024), Ok([[0; 512], [7; 512]].concat()));
}

#[test]
fn a_resize_that_would_do_harm_is_refused() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,block-size=4K --net socket=port");
    for (arguments, cause) in [
        ("disk 4M", "would lose data"),
        ("disk 8193K", "multiple of its block size"),
        ("disk 16000000T", "cannot resize disk"),
        ("port 1G", "there is no disk port"),
    ] {
        let line = format!("resize --control control.sock {arguments}");
        assert_refused(host.directory.path(), &line, cause);
    }
    assert_eq!(capacity(&mut Disk::connect(&host, "disk.sock")), SECTORS);
    assert!(fs::read(host.path("disk.img")).unwrap() == image());
}
