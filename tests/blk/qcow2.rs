//! qcow2 images, with qemu-img as the judge. `crates/qcow2/tests` has the power cuts.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use gangway_rig::{Base, DiskLoad, command, random_bytes, run};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES,
};

use crate::support::*;

/// Returns what the disk should hold afterwards.
fn work_at_random(host: &Host, mut model: Vec<u8>, seed: u64) -> Vec<u8> {
    let (mut disk, mut dice) = (Disk::connect(host, "disk.sock"), fastrand::Rng::with_seed(seed));
    for _ in 0..300 {
        let (sector, most) = (dice.usize(..model.len() / 512), [9, 300, 3000][dice.usize(..3)]);
        let count = dice.usize(1..most).min(model.len() / 512 - sector);
        let (bytes, sector) = (512 * sector..512 * (sector + count), sector as u64);
        match dice.u8(..40) {
            0 => {
                model.resize(model.len() + bytes.len(), 0);
                host.control("resize", &format!("disk +{}", bytes.len()));
            }
            1..5 => {
                assert_eq!(
                    disk.erase(VIRTIO_BLK_T_WRITE_ZEROES, sector, count as u32, dice.u32(..2)),
                    OK
                );
                model[bytes].fill(0);
            }
            5..9 => {
                assert_eq!(disk.erase(VIRTIO_BLK_T_DISCARD, sector, count as u32, 0), OK);
                let left = disk.read(sector, bytes.len() as u32).unwrap();
                assert!(
                    left.iter()
                        .zip(&model[bytes.clone()])
                        .all(|(new, old)| new == old || *new == 0)
                );
                model[bytes].copy_from_slice(&left);
            }
            9..24 => {
                let data = random_bytes(dice.u64(..), bytes.len());
                assert_eq!(disk.write(sector, &data), OK);
                model[bytes].copy_from_slice(&data);
            }
            _ => assert!(
                disk.read(sector, bytes.len() as u32).unwrap() == model[bytes],
                "sector {sector}"
            ),
        }
    }
    model
}

/// Each image is made by these lines, from `text`, which compresses well.
#[test]
fn random_work_on_varied_images_and_stores_leaves_what_qemu_img_expects() {
    let device = LoopDevice::blank(256 << 20, 4096);
    let coarse = Mount::ext4(&device);
    let (on_base, coarse) =
        ("convert -c -O qcow2 text base; create -f qcow2 -b base -F qcow2", coarse.path(""));
    let recipes = [
        format!("{on_base} top"),
        format!("{on_base} -o cluster_size=512,refcount_bits=64 top 5M"),
        format!(
            "{on_base} -o compat=0.10 middle; create -f qcow2 -b middle -F qcow2 -o cluster_size=2M,compat=0.10 top 9M"
        ),
        "create -f qcow2 -b text -F raw -o cluster_size=4k,refcount_bits=2 top 7M".into(),
        "convert -c -O qcow2 -o cluster_size=16k text top".into(),
        "create -f qcow2 -o preallocation=metadata,lazy_refcounts=on top 6M".into(),
    ];
    for (seed, recipe) in recipes.iter().enumerate() {
        for parent in ["/dev/shm", "/var/tmp", coarse.to_str().unwrap()] {
            let directory = scratch_in(parent);
            let text = (0..6_000_100_u32).map(|at| (at / 300) as u8 * u8::from(at >> 19 != 3));
            fs::write(directory.path().join("text"), text.collect::<Vec<u8>>()).unwrap();
            recipe.split("; ").for_each(|line| _ = qemu_img(directory.path(), line));
            let mut model = contents(&directory.path().join("top"));
            let mut host =
                Host::start_in(directory, "--blk socket=disk.sock,path=top,format=qcow2,backing=.");
            for round in 0..2 {
                model = work_at_random(&host, model, 2 * seed as u64 + round);
                host.process.kill();
                assert_sound(&host.path("top"), true);
                assert!(contents(&host.path("top")) == model, "{recipe} in {parent}");
                host.start_again();
            }
        }
    }
}

#[test]
fn an_image_on_a_block_device_works_and_never_shows_the_devices_old_data() {
    let directory = scratch();
    fs::write(directory.path().join("device"), vec![0xee; 32 << 20]).unwrap();
    let device = LoopDevice::new(&directory.path().join("device"), 4096);
    qemu_img(directory.path(), &format!("create -f qcow2 {} 6M", device.0.display()));
    let host = super::serve(&device.0, ",format=qcow2");
    let model = work_at_random(&host, vec![0; 6 << 20], 1);
    drop(host);
    assert_sound(&device.0, true);
    assert!(contents(&device.0) == model);
}

#[test]
fn two_hundred_kills_under_first_writes_lose_nothing_and_corrupt_nothing() {
    let directory = scratch();
    make_overlay(directory.path(), "disk.img", "-o size=128M,cluster_size=8k,refcount_bits=64");
    let mut host = Host::start_in(directory, &format!("--blk socket=disk.sock,{OVERLAY}"));
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    for _ in 0..200 {
        load.move_on();
        load.run(fastrand::usize(1..40));
        std::thread::sleep(Duration::from_micros(fastrand::u64(..300)));
        host.process.kill();
        assert_sound(&host.path("top.qcow2"), false);
        host.start_again();
        load.reconnect(Base::Used);
    }
    load.drain();
    qemu_img(&host.path("."), "convert -U top.qcow2 flat");
    load.assert_stored_in(&host.path("flat"));
}

#[test]
fn a_discard_gives_room_back_and_a_full_store_is_waited_for() {
    let (store, bytes) = (Mount::tmpfs("8M"), random_bytes(1, 1 << 20));
    qemu_img(&store.path(""), "create -f qcow2 top 1G");
    let host = super::serve(&store.path("top"), ",format=qcow2");
    let mut disk = Disk::connect(&host, "disk.sock");
    let filler = store.fill();
    disk.memory.write(disk.data.address, &bytes).unwrap();
    disk.submit(VIRTIO_BLK_T_OUT, 0, &[disk.data.split_at(1 << 20).0], &[]);
    await_condition(&host, "disk", "store-full");
    drop(filler);
    assert_eq!((disk.finish().0, disk.read(0, 1 << 20)), (OK, Ok(bytes)));
    let file = || store.path("top").metadata().unwrap();
    assert!(file().len() <= 2 << 20 && file().blocks() > 2048);
    assert_eq!(disk.erase(VIRTIO_BLK_T_DISCARD, 0, 1 << 21, 0), OK);
    assert!(file().blocks() < 1024);
    assert_sound(&store.path("top"), true);
}

#[test]
fn what_cannot_be_served_is_refused_with_a_command_that_helps() {
    let directory = scratch();
    let directory = directory.path();
    let create = "qemu-img create -q -f qcow2";
    let poke = |at: u32, bytes: &str| {
        format!("printf '{bytes}' | dd of=\"it's\" bs=1 seek={at} conv=notrunc")
    };
    let secret = "--object secret,id=key,data=key -o encrypt.format=aes,encrypt.key-secret=key";
    fs::write(directory.join("KEYFILE"), "key").unwrap();
    for (options, then, cause) in [
        (secret, String::new(), "it is encrypted"),
        ("-o data_file=data", String::new(), "an external data file"),
        ("-o compression_type=zstd", String::new(), "zstd"),
        ("-o extended_l2=on", String::new(), "extended L2"),
        ("", "qemu-img snapshot -c NAME \"it's\"".into(), "internal snapshots"),
        ("", "qemu-img bitmap --add \"it's\" NAME".into(), "it has bitmaps"),
        ("", poke(79, "\\1"), "marked as dirty"),
        ("", poke(79, "\\2"), "marked as corrupt"),
        ("", poke(80, "\\1"), "an unknown feature"),
    ] {
        let shell = |line: &str| run(command("sh", "-ec").arg(line).current_dir(directory));
        shell(&format!("rm -f NEW; {create} {options} \"it's\" 1M; {then}"));
        let serve = |path: &str| format!("--blk socket=a.sock,format=qcow2,path={path}");
        assert_refused(directory, &format!("serve {}", serve("it's")), cause);
        let message = fs::read_to_string(directory.join("refused.log")).unwrap();
        shell(message.split('`').nth(1).unwrap());
        let mended = if directory.join("NEW").exists() { "NEW" } else { "it's" };
        run(command(BINARY, &format!("check {}", serve(mended))).current_dir(directory));
    }
}

#[test]
fn damage_is_refused_at_the_start_or_fails_the_requests_that_meet_it() {
    let directory = scratch();
    let path = directory.path().join("top");
    let damage = |offset: u64, word: u64| {
        qemu_img(directory.path(), "convert -O qcow2 disk.img top");
        fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(&word.to_be_bytes(), offset)
            .unwrap();
    };
    let [counts, l1, l2] = [1 << 16, 3 << 16, 4 << 16];
    for (offset, word, cause) in [
        (0, 0, "not a qcow2 image"),
        (16, 30, "cluster size"),
        (24, u64::MAX, "more than its table covers"),
        (32, 0xffff_ffff, "a table is too large"),
        (56, 0xffff << 32, "a table is too large"),
        (40, 1 << 40, "cut short"),
        (l1, 1 << 63 | counts, "its tables overlap"),
        (counts, 1 << 50, "reference counts"),
        (l2, 1 << 63 | l1, "second-level table"),
        (l2, 1 << 63 | 1 << 40, "second-level table"),
    ] {
        damage(offset, word);
        assert_refused(directory.path(), "serve --blk socket=a.sock,path=top,format=qcow2", cause);
    }
    damage(l2, 1 << 62 | 5 << 16);
    let host = super::serve(&path, ",format=qcow2");
    let mut disk = Disk::connect(&host, "disk.sock");
    assert_eq!((disk.read(0, 512), disk.write(0, &[1; 512])), (Err(IO_ERROR), IO_ERROR));
    assert_eq!(disk.read(128, 512).unwrap(), image()[1 << 16..][..512]);
}

#[test]
fn only_an_allowed_backing_file_is_opened_and_then_locked() {
    let directory = scratch();
    let home = directory.path().to_owned();
    fs::create_dir(home.join("bases")).unwrap();
    std::os::unix::fs::symlink("../disk.img", home.join("bases/link")).unwrap();
    for (backing, keys, cause) in [
        ("disk.img -F raw", "", "no backing= allows that"),
        ("bases/../disk.img -F raw", ",backing=bases", "no backing= allows that"),
        ("bases/link -F raw", ",backing=bases", "no backing= allows that"),
        ("disk.img -F vmdk", ",backing=.", "neither raw nor qcow2"),
        ("./top -F qcow2", ",backing=.,readonly=on", "runs in a circle"),
    ] {
        qemu_img(&home, &format!("create -f qcow2 -u -b {backing} top 1M"));
        assert_refused(
            &home,
            &format!("serve --blk socket=a.sock,path=top,format=qcow2{keys}"),
            cause,
        );
    }
    qemu_img(&home, "create -f qcow2 -b disk.img -F raw top");
    let host = Host::start_in(
        directory,
        "--blk socket=a.sock,path=top,format=qcow2,backing=bases,backing=disk.img",
    );
    let qemu_may = |flags| {
        command("qemu-io", &format!("-f raw {flags} -c flush disk.img"))
            .current_dir(&home)
            .output()
            .unwrap()
            .status
            .success()
    };
    assert_eq!(["-r", ""].map(qemu_may), [true, false]);
    assert_eq!(Disk::connect(&host, "a.sock").read(0, 512).unwrap(), image()[..512]);
}

#[test]
fn the_target_of_a_migration_reads_the_tables_anew() {
    let directory = scratch();
    make_overlay(directory.path(), "disk.img", "");
    let target =
        Host::start_in(directory, &format!("--blk socket=disk.sock,{OVERLAY},incoming=on"));
    let source = super::serve(
        &target.path("top.qcow2"),
        &format!(",format=qcow2,backing={}", target.path(".").display()),
    );
    let model = work_at_random(&source, image(), 2);
    drop(source);
    let model = work_at_random(&target, model, 3);
    assert_sound(&target.path("top.qcow2"), true);
    assert!(contents(&target.path("top.qcow2")) == model);
}
