//! The block device against qemu-storage-daemon, with libblkio as a polling client.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, Process, command, random_bytes};

use crate::rounds::{Contender, compare};
use crate::{Bench, MEASURE, WARM_UP};

const IMAGE_LEN: usize = 256 << 20;
const BLOCK_LEN: usize = 4096;
const DEPTH: usize = 32;

/// Reads an image in a directory under `parent`, all of which is in memory.
pub fn random_reads(bench: &Bench, parent: &str) -> String {
    let directory = tempfile::tempdir_in(parent).expect("no room for an image");
    let directory = directory.path();
    let (path, image) = (directory.join("disk.img"), random_bytes(1, IMAGE_LEN));
    File::create(&path)
        .and_then(|mut file| file.write_all(&image).and_then(|()| file.sync_all()))
        .expect("no room for an image");

    let mut settings = vec!["aio=io_uring,cache.direct=off", "aio=threads,cache.direct=off"];
    // From Linux 6.6, tmpfs takes O_DIRECT, which lets the peer read it without helper threads.
    let on_tmpfs = rustix::fs::statfs(directory).expect("it exists").f_type == libc::TMPFS_MAGIC;
    if on_tmpfs && File::options().read(true).custom_flags(libc::O_DIRECT).open(&path).is_ok() {
        settings.push("aio=native,cache.direct=on");
    }

    let image = &image;
    let ours = Contender::new("gangway", || {
        let _daemon =
            bench.start_daemon(directory, "--blk socket=disk.sock,path=disk.img,direct=off");
        load(&directory.join("disk.sock"), image)
    });
    let peers = settings.into_iter().map(|setting| {
        Contender::new(format!("qemu-storage-daemon {setting}"), move || {
            let mut peer = start_peer(bench, directory, setting);
            let rate = load(&directory.join("peer.sock"), image);
            peer.terminate();
            rate
        })
    });
    compare("k IOPS", &std::iter::once(ours).chain(peers).collect::<Vec<_>>())
}

fn start_peer(bench: &Bench, directory: &Path, setting: &str) -> Process {
    let arguments = format!(
        "--cpu-list {} qemu-storage-daemon --pidfile peer.pid --object iothread,id=io,poll-max-ns=1000000 \
         --blockdev driver=file,node-name=disk,filename=disk.img,{setting} \
         --export type=vhost-user-blk,id=export,node-name=disk,addr.type=unix,\
         addr.path=peer.sock,writable=on,iothread=io",
        bench.backend_cpu
    );
    let mut peer = Process::spawn(command("taskset", &arguments), directory, "qemu-storage-daemon");
    peer.wait_until_ready(|_| directory.join("peer.pid").exists());
    peer
}

/// Returns thousands of reads a second. Each read must succeed, and the last of each slot is
/// compared with `image`.
fn load(socket: &Path, image: &[u8]) -> f64 {
    let mut client = BlkClient::connect(socket, 1, DEPTH, BLOCK_LEN);
    let (mut random, mut offsets, mut done) = (fastrand::Rng::with_seed(1), [0; DEPTH], Vec::new());
    let mut submit = |client: &mut BlkClient, slot: usize| {
        offsets[slot] = random.usize(..IMAGE_LEN / BLOCK_LEN) * BLOCK_LEN;
        client.submit(
            slot,
            &BlkRequest::Read {
                offset: offsets[slot] as u64,
                parts: std::slice::from_ref(&(0..BLOCK_LEN)),
            },
        );
    };
    (0..DEPTH).for_each(|slot| submit(&mut client, slot));

    let mut run = |duration: Duration| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < duration {
            client.poll(&mut done);
            for (slot, errno) in done.drain(..) {
                assert_eq!(errno, 0, "a read failed");
                submit(&mut client, slot);
                count += 1;
            }
        }
        f64::from(count) / start.elapsed().as_secs_f64() / 1e3
    };
    run(WARM_UP);
    let rate = run(MEASURE);

    client.wait();
    for (slot, offset) in offsets.into_iter().enumerate() {
        assert!(
            *client.buffer(slot) == image[offset..offset + BLOCK_LEN],
            "a read brought the wrong data"
        );
    }
    rate
}
