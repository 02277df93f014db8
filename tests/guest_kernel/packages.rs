//! The tenant's two packages, in a Debian guest that follows the manual.

use std::fs::File;
use std::path::Path;

use gangway_rig::{Guest, GuestConfig, Network, command, run, wait_until};

use super::doctor::assert_finds;
use super::lab::MIB;
use crate::support::{Host, scratch};

const MANUAL: &str = include_str!("../../docs/guest-kernel.md");
const FROM_DISK: &str = "root=/dev/vda rw init=/lib/systemd/systemd systemd.unit=multi-user.target";
const NO_POOL: &str = "no zero-copy, because the kernel has no shared pool";

/// Runs the first example under a heading.
fn follow(guest: &mut Guest, heading: &str) {
    let example = MANUAL.split_once(heading).unwrap().1.split("```").nth(1).unwrap();
    let script: String =
        example.bytes().skip("sh".len()).map(|it| format!("\\x{it:02x}")).collect();
    guest.run(&format!("printf '{script}' >/root/example; bash -e /root/example"));
}

fn power_off(mut guest: Guest) {
    guest.qemu.say("systemctl poweroff");
    wait_until("the guest is off", || guest.qemu.has_exited());
}

#[test]
#[ignore = "make test-guest"]
fn after_a_reboot_the_manuals_examples_are_zero_copy_and_the_doctor_says_so() {
    let (network, directory) = (Network::enter(), scratch());
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/guest/tenant.img");
    run(command("cp", "--sparse=always").arg(built).arg(directory.path().join("root.img")));
    File::create(directory.path().join("data.img")).unwrap().set_len(64 * MIB as u64).unwrap();
    let host = Host::start_in(
        directory,
        "--blk socket=root.sock,path=root.img --blk socket=data.sock,path=data.img \
         --net socket=net.sock --uplink tap=tap0",
    );
    network.configure("tap0");
    let machine = GuestConfig {
        disks: &["root.sock", "data.sock"],
        net: Some("net.sock"),
        memory: "2G",
        ..GuestConfig::BARE
    };
    let boot = |config| Guest::boot(host.directory.path(), config);

    let mut guest = boot(GuestConfig { parameters: "system=/dev/vda", ..machine });
    guest.run("dpkg --install /root/linux-image-shpool.deb /root/gangway-guest.deb");
    guest.run("systemctl cat gangway-disk@ gangway-witness; ! gangway-guest doctor");
    let unpatched = "no zero-copy, because it lacks gangway's patches";
    assert_finds(&mut guest, &[("kernel", unpatched), ("eth0, sending", NO_POOL)]);
    let image = guest.run("ls /boot/vmlinuz-*-shpool");
    power_off(guest);

    // The VMM loads a confidential guest's kernel, so that it is measured.
    let kernel = host.path("vmlinuz");
    let dump = format!("dump {image} vmlinuz");
    run(command("/usr/sbin/debugfs", "root.img -R").arg(dump).current_dir(host.directory.path()));
    let machine = GuestConfig { kernel: Some(&kernel), parameters: FROM_DISK, ..machine };
    let mut guest = boot(machine);
    guest.run(
        "cd /sys/kernel; grep -qx 134217728 mm/shpool/size_bytes; test ! -e /sys/module/cvmsim",
    );
    guest.run("echo hist:keys=dev_name:vals=size >/sys/kernel/tracing/events/swiotlb/swiotlb_bounced/trigger");
    follow(&mut guest, "### LUKS");
    follow(&mut guest, "### nginx");
    let len = 16 * MIB;
    guest.run(&format!(
        "head -c {len} /dev/urandom >/srv/file; sync; echo 3 >/proc/sys/vm/drop_caches"
    ));
    let fetch = || {
        run(&mut command(
            "curl",
            "--noproxy * -fsSk -o /dev/null -w %{size_download} https://192.0.2.2/file",
        ))
    };
    // The first fetch also reads nginx from the unencrypted disk.
    fetch();
    guest.run("dd if=/srv/file iflag=nocache count=0");
    let (before, read) = (guest.bounced_bytes(), host.counter("data", "read_bytes"));
    assert_eq!(fetch(), len.to_string());
    let bounced = guest.bounced_bytes() - before;
    assert!(host.counter("data", "read_bytes") - read >= len as u64);
    // Either path alone would bounce it all. What is left is headers, and buffers for acknowledgements.
    assert!(bounced < len as u64 / 4, "{bounced} bytes were bounced");
    assert_finds(
        &mut guest,
        &[
            ("kernel", "zero-copy"),
            ("vdb, volume data", "zero-copy"),
            ("eth0, sending", "zero-copy"),
            ("eth0, receiving", "no zero-copy, because shpool.rx is off"),
        ],
    );
    power_off(guest);

    let parameters = format!("{FROM_DISK} shpool=0");
    let mut guest =
        Guest::boot(host.directory.path(), GuestConfig { parameters: &parameters, ..machine });
    assert_finds(&mut guest, &[("kernel", "no zero-copy, because its shared pool is off")]);
}
