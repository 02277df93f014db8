//! What only SEV-SNP or TDX hardware can confirm. An emulated guest rehearses it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use gangway_probe::Suite::Tls13Aes128;
use gangway_rig::{GuestConfig, HOST_V4, confidential};

use super::lab::*;
use super::{disks, tampering, tls};

#[test]
#[ignore = "make test-guest"]
fn devices_reach_the_pool_and_nothing_else() {
    let mut lab = Lab::start(WITH_POOL);
    let encryption = lab.run("dmesg | sed -n 's/.*Memory Encryption Features active: //p'");
    println!("Memory encryption: {encryption:?}");
    assert_eq!(encryption.is_empty(), confidential().is_none());
    assert_eq!(lab.pool.len(), POOL_LEN);
    assert_both_users_save_the_copy(&mut lab, "with this CPU's best drivers");
}

#[test]
#[ignore = "make test-guest"]
fn the_best_cipher_drivers_refuse_a_bit_that_changes() {
    let mut lab = Lab::start(WITH_POOL);
    let flags = lab.run("grep -m 1 ^flags /proc/cpuinfo");
    let has_vaes = ["vaes", "vpclmulqdq"].iter().all(|flag| flags.split(' ').any(|it| it == *flag));
    for driver in ["gcm(aes)", "xts(aes)"].map(|algorithm| lab.driver(algorithm)) {
        println!("Cipher driver: {driver}");
        assert!(driver.ends_with("-once") && driver.contains("vaes") == has_vaes, "{driver}");
    }
    tampering::assert_flips_are_refused(&mut lab, Tls13Aes128);
}

#[test]
#[ignore = "make test-guest"]
fn the_kernel_after_a_kexec_has_a_pool_that_works() {
    let mut lab = Lab::start(WITH_POOL);
    load_next_kernel(&mut lab, "$(find . -xdev ! -path './tmp/*')", "");
    lab.guest.qemu.say("probe kexec");
    lab.guest.finish_boot();
    lab.run("grep -w next /proc/cmdline");
    assert_both_users_save_the_copy(&mut lab, "after a kexec");
}

#[test]
#[ignore = "make test-guest"]
fn a_kdump_kernel_reads_all_memory_and_writes_to_a_disk() {
    let parameters = &format!("{} crashkernel=192M", WITH_POOL.parameters);
    let mut lab = Lab::start(GuestConfig { parameters, ..WITH_POOL });
    let shell = "init bin bin/busybox bin/guest-shell.sh dev proc sbin sys tmp";
    load_next_kernel(&mut lab, shell, "--crash");
    // Init then ends, which is a panic.
    lab.guest.qemu.say("kill -KILL $PPID");
    lab.guest.finish_boot();

    assert_eq!(lab.counter("size_bytes"), 0);
    lab.run("dd if=/proc/vmcore of=/dev/null bs=1M");
    lab.run("dd if=/proc/vmcore of=/dev/vda bs=1M count=1 conv=fsync");
    assert!(fs::read(lab.host.path("disk.img")).unwrap().starts_with(b"\x7fELF"));
}

fn assert_both_users_save_the_copy(lab: &mut Lab, case: &str) {
    disks::format(&mut lab.guest, "/dev/vda", "");
    disks::assert_zero_copy(lab, case);
    tls::assert_zero_copy(lab, HOST_V4, Tls13Aes128, case);
}

/// Loads the running kernel once more, with `files` as its initramfs and `next` as a further parameter.
fn load_next_kernel(lab: &mut Lab, files: &str, flags: &str) {
    let [kernel, _] = WITH_POOL.image.kernel_and_initramfs();
    let kernel = fs::read(kernel).unwrap();
    let disk = File::options().write(true).open(lab.host.path("disk.img")).unwrap();
    disk.write_all_at(&kernel, 0).unwrap();
    lab.run(&format!(
        "cd /; head -c {} /dev/vda >/tmp/kernel; printf '%s\\n' {files} | cpio -o -H newc >/tmp/initramfs; \
         probe load-kernel {flags} /tmp/kernel /tmp/initramfs \"$(cat /proc/cmdline) next\"",
        kernel.len()
    ));
}
