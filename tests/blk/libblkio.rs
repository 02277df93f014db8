//! The block device under libblkio's driver.

use std::fs;
use std::ops::Range;
use std::path::Path;

use gangway_rig::{BlkClient, BlkRequest};

use super::serve;
use crate::support::*;

const SLOTS: usize = 32;
const ZONE_LEN: usize = IMAGE_LEN / SLOTS;

/// Cuts `len` bytes into up to four parts with gaps between them, on multiples of `grain`.
fn scatter(random: &mut fastrand::Rng, len: usize, grain: usize) -> Vec<Range<usize>> {
    let mut cuts: Vec<usize> =
        (0..3).map(|_| random.usize(..len) / grain * grain).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2)
        .enumerate()
        .map(|(number, cut)| cut[0] + number * grain..cut[1] + number * grain)
        .collect()
}

/// Runs random reads, writes and zeroing on four queues against a model, each slot in a zone of its own.
pub fn exercise(host: &Host, store: &Path) {
    let mut client = BlkClient::connect(&host.path("disk.sock"), 4, SLOTS, 2 * ZONE_LEN);
    assert_eq!(client.capacity(), IMAGE_LEN as u64);
    let (mut model, mut random) = (image(), fastrand::Rng::with_seed(1));
    for round in 0..40 {
        let mut reads = Vec::new();
        for slot in 0..SLOTS {
            let len = 512 * random.usize(1..=ZONE_LEN / 1024);
            let at = slot * ZONE_LEN + 512 * random.usize(..ZONE_LEN / 1024);
            let (offset, parts) =
                (at as u64, scatter(&mut random, len, if round % 2 == 0 { 512 } else { 1 }));
            random.fill(&mut client.buffer(slot)[..len + 2048]);
            if random.u8(..8) == 0 {
                model[at..at + len].fill(0);
                let (len, unmap) = (len as u64, random.bool());
                client.submit(slot, &BlkRequest::WriteZeroes { offset, len, unmap });
            } else if random.bool() {
                model[at..at + len].copy_from_slice(&gather(client.buffer(slot), &parts));
                client.submit(slot, &BlkRequest::Write { offset, parts: &parts });
            } else {
                client.submit(slot, &BlkRequest::Read { offset, parts: &parts });
                reads.push((slot, parts, at..at + len));
            }
        }
        assert_eq!(client.wait().iter().filter(|(_, errno)| *errno == 0).count(), SLOTS);
        for (slot, parts, range) in reads {
            assert!(
                gather(client.buffer(slot), &parts) == model[range],
                "round {round}, slot {slot}"
            );
        }
    }
    client.submit(0, &BlkRequest::Flush);
    assert_eq!(client.wait(), [(0, 0)]);
    assert!(fs::read(store).unwrap() == model);
    host.wait_for_counter("disk", "flushes", 1);
}

fn gather(buffer: &[u8], parts: &[Range<usize>]) -> Vec<u8> {
    parts.iter().map(|part| &buffer[part.clone()]).collect::<Vec<_>>().concat()
}

pub fn is_open_direct(host: &Host, store: &Path) -> bool {
    let mut fds = fs::read_dir(host.proc("fd")).unwrap().map(Result::unwrap);
    let fd = fds.find(|fd| fs::read_link(fd.path()).is_ok_and(|target| target == store)).unwrap();
    let info = fs::read_to_string(host.proc("fdinfo").join(fd.file_name())).unwrap();
    let flags = info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap();
    i32::from_str_radix(flags.trim(), 8).unwrap() & libc::O_DIRECT != 0
}

#[test]
fn files_keep_their_data() {
    for (parent, option, direct) in
        [("/dev/shm", "", false), ("/var/tmp", ",direct=off", false), ("/var/tmp", "", true)]
    {
        let host = Host::start_in(
            scratch_in(parent),
            &format!("--blk socket=disk.sock,path=disk.img{option}"),
        );
        assert_eq!(is_open_direct(&host, &host.path("disk.img")), direct);
        exercise(&host, &host.path("disk.img"));
    }
}

#[test]
fn block_devices_keep_their_data() {
    for (sector_len, option) in [(512, ""), (4096, ""), (4096, ",direct=off")] {
        let backing = scratch();
        let device = LoopDevice::new(&backing.path().join("disk.img"), sector_len);
        let host = serve(&device.0, option);
        assert_eq!(is_open_direct(&host, &device.0), option.is_empty());
        exercise(&host, &device.0);
    }
}
