//! The tenant's units, under real systemd and udev.

use super::*;

#[test]
#[ignore = "needs the systemd guest: `make test-package`"]
fn a_mount_opens_its_witnessed_disk_first_and_is_unmounted_before_it_closes() {
    let (directory, root) = (scratch(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    let mut tar = command("tar", "--create --file files.img -C");
    tar.arg(Path::new(BINARY).parent().unwrap()).args(["gangway-guest", "gangway-witness", "-C"]);
    run(tar.arg(root.join("guest-driver")).arg("units").current_dir(directory.path()));
    File::create(directory.path().join("store.img")).unwrap().set_len(32 << 20).unwrap();
    let host = Host::start_in(
        directory,
        "--blk socket=files.sock,path=files.img --blk socket=store.sock,path=store.img",
    );
    let (disks, initramfs) = (&["files.sock", "store.sock"], root.join("target/guest/systemd"));
    let config =
        GuestConfig { disks, initramfs: Some(&initramfs), memory: "2G", ..GuestConfig::BARE };
    let mut guest = Guest::boot(host.directory.path(), config);
    guest.run(
        "dpkg-deb --fsys-tarfile /root/udev.deb | tar -x --keep-directory-symlink -C /; cd /root; tar -xf /dev/vda; \
         mv gangway-{guest,witness} /usr/bin; cp units/*.service /etc/systemd/system; cp units/*.rules /etc/udev/rules.d; \
         mkdir -p /etc/gangway/disks /mnt; printf 'DEVICE=/dev/vdb\\nOPTIONS=--key /run/data.key\\n' >/etc/gangway/disks/data; \
         echo '/dev/gangway/data /mnt ext4 x-systemd.requires=gangway-disk@data.service' >/etc/fstab; \
         systemctl daemon-reload; systemctl start systemd-udevd",
    );
    guest.run(
        "address=$(gangway-witness init 127.0.0.1); systemctl enable --now gangway-witness; \
         until ss -ltn | grep :7461; do sleep 0.2; done; \
         gangway-guest disk format /dev/vdb --key /run/data.key --witness $address; \
         systemctl start gangway-disk@data; busybox mke2fs -b 4096 /dev/gangway/data; systemctl stop gangway-disk@data",
    );
    guest.run("systemctl start mnt.mount; echo kept >/mnt/file; systemctl restart gangway-witness");
    guest.run("systemctl stop gangway-disk@data; test ! -e /mnt/file -a ! -e /dev/gangway/data");
    assert_eq!(guest.run("systemctl show --value -p Result gangway-disk@data"), "success");
    assert_eq!(guest.run("systemctl start mnt.mount; cat /mnt/file"), "kept");
}
