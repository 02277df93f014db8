//! How long a guest has to wait while its disk is copied.

use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, command, run};

use super::READS;
use crate::Bench;
use crate::image::{IMAGE_LEN, Store, TestImage};
use crate::report::Table;
use crate::rounds::Contender;

/// It shows how long the store itself stalls under such a copy.
const DD: &str = "if=disk.img of=copy bs=1M iflag=direct oflag=direct conv=fsync";

/// `verb` is `snapshot` or `move`. The guest keeps 32 random writes of 4 KiB under way.
pub fn pauses(bench: &Bench, verb: &str) -> Vec<Table> {
    let measure = |store, is_ours| {
        let image = TestImage::new(store);
        let daemon = bench.start_daemon(image.directory(), "--blk socket=disk.sock,path=disk.img");
        let mut client = BlkClient::connect(&daemon.path("disk.sock"), 1, READS.depth, READS.len);
        (0..READS.depth).for_each(|slot| client.buffer(slot).fill(1));
        let (start, mut done) =
            (Instant::now(), Vec::from_iter((0..READS.depth).map(|slot| (slot, 0))));
        let (mut sent, mut slowest, mut pause, mut last) =
            (vec![start; READS.depth], Duration::ZERO, Duration::ZERO, start);
        std::thread::scope(|scope| {
            let copy = bench.as_backend(|| {
                scope.spawn(|| match is_ours {
                    true => daemon.control(verb, "disk copy"),
                    false => run(command("dd", DD).current_dir(image.directory())),
                })
            });
            while !copy.is_finished() {
                for (slot, errno) in done.drain(..) {
                    assert_eq!(errno, 0, "a request failed");
                    let now = Instant::now();
                    slowest = slowest.max(now - std::mem::replace(&mut sent[slot], now));
                    pause = pause.max(now - std::mem::replace(&mut last, now));
                    let offset = (fastrand::usize(..IMAGE_LEN / READS.len) * READS.len) as u64;
                    client.submit(
                        slot,
                        &BlkRequest::Write { offset, parts: std::slice::from_ref(&(0..READS.len)) },
                    );
                }
                client.poll(&mut done);
            }
        });
        let time = start.elapsed();
        client.wait();
        [pause, slowest, time].map(|time| 1e3 * time.as_secs_f64())
    };
    let cases = [
        ("ext4 in memory", Store::Loop, true),
        ("ext4 on a disk", Store::Direct, true),
        ("ext4 on a disk, with dd in its place", Store::Direct, false),
    ];
    let contenders =
        cases.map(|(name, store, is_ours)| Contender::new(name, move || measure(store, is_ours)));
    let mut tables = bench.compare(
        &["ms with no completion", "ms for the slowest request", "ms for the copy"],
        &contenders,
    );
    tables.iter_mut().for_each(|table| table.ratios.clear());
    tables
}
