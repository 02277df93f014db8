//! dm-crypt.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use gangway_rig::{Guest, GuestConfig, Image, Sharing};

use super::lab::*;

const LEN: usize = 16 * MIB;
const WRITE: &str = "dd if=/tmp/plain of=/dev/mapper/secret bs=1M oflag=direct conv=fsync";
const READ: &str =
    "dd if=/dev/mapper/secret of=/tmp/back bs=1M count=16 iflag=direct; cmp /tmp/back /tmp/plain";
const CLOSE: &str = "cryptsetup close secret";

fn open(guest: &mut Guest, device: &str, flags: &str) {
    guest.run(&format!("probe payload {LEN} >/tmp/plain"));
    guest.open_luks(device, flags);
}

/// Makes a LUKS2 volume and opens it as /dev/mapper/secret.
pub fn format(guest: &mut Guest, device: &str, flags: &str) {
    guest.format_luks(device, flags);
    open(guest, device, "");
}

/// The costs of writing the volume and of reading it back.
fn write_and_read(lab: &mut Lab) -> [Cost; 2] {
    [WRITE, READ].map(|line| lab.measure_secret(|lab| drop(lab.run(line))))
}

#[track_caller]
pub fn assert_zero_copy(lab: &mut Lab, case: &str) {
    for (cost, verb) in write_and_read(lab).into_iter().zip(["write", "read"]) {
        assert!(cost.percent_of(LEN, &format!("dm-crypt {verb}, {case}")) <= 0.5, "{cost:?}");
        assert!(cost.crypt >= LEN, "{cost:?}");
    }
}

#[track_caller]
pub fn assert_bounced(lab: &mut Lab, case: &str) {
    for (cost, verb) in write_and_read(lab).into_iter().zip(["write", "read"]) {
        assert!(cost.percent_of(LEN, &format!("dm-crypt {verb}, {case}")) >= 100.0, "{cost:?}");
        assert_eq!(cost.crypt, 0, "{case}");
    }
}

#[test]
#[ignore = "make test-guest, with an older CPU"]
fn xts_is_not_bounced() {
    let mut lab = Lab::start(GuestConfig { cpu: AVX_CPU, ..WITH_POOL });
    assert_eq!(lab.driver("xts(aes)"), "xts-aes-aesni-avx-once");
    for flags in ["--sector-size 512", "--sector-size 4096 --key-size 256"] {
        format(&mut lab.guest, "/dev/vda", flags);
        assert_zero_copy(&mut lab, flags);
        lab.run(CLOSE);
    }

    // The cipher now runs in interrupts, where it is sometimes deferred.
    open(&mut lab.guest, "/dev/vda", "--perf-no_read_workqueue --perf-no_write_workqueue");
    assert_zero_copy(&mut lab, "no workqueues");
    lab.guest.verify_disk("mapper/secret", 32);
    lab.run(CLOSE);

    format(&mut lab.guest, "/dev/vda", "--sector-size 512");
    let odd_sizes = "dd if=/tmp/plain of=/dev/mapper/secret bs=37376 count=99 oflag=direct; \
                     dd if=/dev/mapper/secret of=/tmp/back bs=1536 count=2409 iflag=direct; \
                     head -c 3700224 /tmp/plain | cmp /tmp/back";
    assert!(lab.measure_secret(|lab| drop(lab.run(odd_sizes))).crypt >= 2 * 3700224);

    let cached = "dd if=/tmp/plain of=/dev/mapper/secret bs=1M conv=fsync; echo 3 >/proc/sys/vm/drop_caches; \
                  head -c 16777216 /dev/mapper/secret | cmp /tmp/plain";
    let cost = lab.measure_secret(|lab| drop(lab.run(cached)));
    assert!(cost.percent_of(2 * LEN, "dm-crypt through the page cache") <= 0.5, "{cost:?}");

    // Each request still bounces its header, its status and its descriptor table.
    let small = "dd if=/tmp/plain of=/dev/mapper/secret bs=4k count=1024 oflag=direct";
    let cost = lab.measure_secret(|lab| drop(lab.run(small)));
    assert!(cost.percent_of(4 * MIB, "dm-crypt write, 4 KiB requests") <= 2.0, "{cost:?}");
}

#[test]
#[ignore = "make test-guest"]
fn a_read_that_fails_gives_its_pages_back() {
    let mut lab = Lab::start(WITH_POOL);
    format(&mut lab.guest, "/dev/vda", "");
    File::create(lab.host.path("disk.img")).unwrap();
    let cost = lab.measure(|lab| {
        let complaint = lab.run("! dd if=/dev/mapper/secret of=/dev/null bs=1M iflag=direct");
        assert!(complaint.contains("Input/output error"), "{complaint}");
    });
    assert!(cost.crypt >= MIB, "{cost:?}");
}

#[test]
#[ignore = "make test-guest, with an older CPU"]
fn xts_drivers_that_are_not_allowed_get_no_shared_page() {
    for (cpu, driver) in [(AESNI_CPU, "xts-aes-aesni"), (PLAIN_CPU, "xts(ecb(aes-generic))")] {
        let mut lab = Lab::start(GuestConfig { cpu, ..WITH_POOL });
        format(&mut lab.guest, "/dev/vda", "");
        assert_eq!(lab.driver("xts(aes)"), driver);
        assert_bounced(&mut lab, driver);
    }
}

/// A second control for the scan, and the reason why the series clears bounce buffers.
#[test]
#[ignore = "make test-guest, with an older CPU"]
fn a_bounced_read_shows_the_buffers_old_contents_only_if_no_pool_was_asked_for() {
    // A TDX host can make the pool fail, as too large a size does.
    for (parameters, leaks) in [("", true), ("shpool=32M", false), ("shpool=1T", false)] {
        let mut lab = Lab::start(GuestConfig { cpu: AESNI_CPU, parameters, ..WITH_POOL });
        format(&mut lab.guest, "/dev/vda", "");
        lab.run(WRITE);
        // dd's buffer holds plaintext when a read fails, and so nothing overwrites the bounced copy.
        let image = File::options().write(true).open(lab.host.path("disk.img")).unwrap();
        image.set_len(LEN as u64).unwrap();
        let leak = lab.find_leak(|lab| {
            lab.run("! dd if=/dev/mapper/secret of=/dev/null bs=1M iflag=direct");
        });
        assert_eq!(leak.is_some(), leaks, "{parameters}");
    }
}

#[test]
#[ignore = "make test-guest"]
fn other_modes_and_stacked_devices_get_no_shared_page() {
    let mut lab = Lab::start(WITH_POOL);
    for cipher in ["aes-cbc-essiv:sha256", "aes-xts-benbi"] {
        format(&mut lab.guest, "/dev/vda", &format!("--cipher {cipher}"));
        assert_bounced(&mut lab, cipher);
        lab.run(CLOSE);
    }
    lab.run("losetup /dev/loop0 /dev/vda");
    format(&mut lab.guest, "/dev/loop0", "");
    let [write, _cached_read] = write_and_read(&mut lab);
    assert_eq!(write.crypt, 0);
}

#[test]
#[ignore = "make test-guest"]
fn luks2_disks_move_between_the_patched_kernel_and_the_stock_one() {
    let stock =
        GuestConfig { image: Image::StockWithTools, sharing: Sharing::Bounced, ..WITHOUT_POOL };
    let host = crate::support::Host::start("--blk socket=disk.sock,path=disk.img");
    // fio's blocks carry their own checksums and offsets.
    for (writer, reader) in [(WITH_POOL, stock), (stock, WITH_POOL)] {
        for (config, writes) in [(writer, true), (reader, false)] {
            let mut guest = Guest::boot(host.directory.path(), GuestConfig { net: None, ..config });
            if config.sharing == Sharing::Bounced {
                guest.run("modprobe -a dm-crypt aesni-intel algif_skcipher");
            }
            if writes {
                format(&mut guest, "/dev/vda", "");
                guest.verify_disk("mapper/secret", 4);
            } else {
                open(&mut guest, "/dev/vda", "");
                guest.reverify_disk("mapper/secret", 4);
            }
            if config.sharing == Sharing::Split {
                guest.run(&format!("test $(cat {POOL}/crypt/allocated_bytes) -ge {}", 4 * MIB));
            }
            guest.run(CLOSE);
        }
    }
}

#[test]
#[ignore = "make test-guest"]
fn dm_integrity_bounces_and_reports_a_flipped_bit() {
    let mut lab = Lab::start(WITH_POOL);
    for flags in ["--integrity hmac-sha256", "--cipher aes-gcm-random --integrity aead"] {
        format(&mut lab.guest, "/dev/vda", &format!("{flags} --sector-size 4096"));
        lab.run(CLOSE);
        open(&mut lab.guest, "/dev/vda", "--integrity-no-journal");
        assert_bounced(&mut lab, flags);
        assert_flipped_bit_is_an_error(&mut lab);
        lab.run(CLOSE);
    }

    // Here dm-crypt has no tags of its own, and cannot tell what is beneath it.
    lab.run(
        "dd if=/dev/zero of=/dev/vda bs=1M count=4 oflag=direct; \
         integritysetup format --batch-mode --sector-size 4096 /dev/vda; \
         integritysetup open --integrity-no-journal /dev/vda checked",
    );
    format(&mut lab.guest, "/dev/mapper/checked", "");
    assert_bounced(&mut lab, "on top of dm-integrity");
    assert_flipped_bit_is_an_error(&mut lab);
}

fn assert_flipped_bit_is_an_error(lab: &mut Lab) {
    // The block of the image that changes throughout is the one that was written.
    let path = lab.host.path("disk.img");
    let before = fs::read(&path).unwrap();
    lab.run(
        "dd if=/dev/urandom of=/dev/mapper/secret bs=4k seek=100 count=1 oflag=direct conv=fsync",
    );
    let after = fs::read(&path).unwrap();
    let mut blocks = before.chunks(4096).zip(after.chunks(4096));
    let block =
        blocks.position(|(old, new)| old.iter().zip(new).filter(|(a, b)| a != b).count() > 4000);
    let at = block.unwrap() * 4096 + 1234;

    // Read by way of the page cache, since direct I/O reports EILSEQ.
    let read = "dd if=/dev/mapper/secret of=/dev/null bs=4k count=1";
    lab.run(&format!("{read} skip=100; echo 3 >/proc/sys/vm/drop_caches"));
    let image = File::options().write(true).open(path).unwrap();
    image.write_all_at(&[after[at] ^ 1], at as u64).unwrap();
    image.sync_all().unwrap();
    let complaint = lab.run(&format!("if {read} skip=100; then false; fi"));
    assert!(complaint.contains("Input/output error"), "{complaint}");
    lab.run(&format!("{read} skip=101 iflag=direct"));
}
