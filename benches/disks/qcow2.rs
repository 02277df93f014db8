//! qcow2 images, against qemu-storage-daemon.

use std::path::Path;
use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, command, random_bytes, run};

use super::{READS, keep_best, peers};
use crate::Bench;
use crate::image::{IMAGE_LEN, Store, TestImage};
use crate::relay::{Relay, WHOLE_RELAY};
use crate::report::Table;
use crate::rounds::Contender;

const CLUSTER_LEN: usize = 64 << 10;

fn connect(socket: &Path) -> BlkClient {
    BlkClient::connect(socket, 1, READS.depth, READS.len)
}

/// Each serves `load` a fresh overlay on disk.img, or a copy of that.
fn contenders<'a>(
    bench: &'a Bench,
    image: &'a TestImage,
    is_overlay: bool,
    load: &'a dyn Fn(BlkClient, Relay<'_>) -> f64,
) -> Vec<Contender<'a>> {
    let prepare = move || {
        let directory = image.branch();
        let line = match is_overlay {
            true => "create -f qcow2 -b disk.img -F raw top.qcow2",
            false => "convert -t writeback -f raw -O qcow2 disk.img top.qcow2",
        };
        run(command("qemu-img", line).current_dir(directory.path()));
        directory
    };
    let direct = if image.store.is_direct() { "on" } else { "off" };
    let mut contenders = vec![Contender::relayed("gangway", move |relay| {
        let directory = prepare();
        let disk =
            format!("--blk socket=disk.sock,path=top.qcow2,format=qcow2,backing=.,direct={direct}");
        let daemon = bench.start_daemon(directory.path(), &disk);
        [load(connect(&daemon.path("disk.sock")), relay)]
    })];
    contenders.extend(peers::storage_daemon_settings(image).into_iter().map(|setting| {
        Contender::relayed(format!("{} {setting}", peers::STORAGE_DAEMON), move |relay| {
            let file = |prefix, name| {
                let keys = format!("driver=file,filename={name},{setting}");
                keys.split(',').map(|key| format!(",{prefix}file.{key}")).collect::<String>()
            };
            let mut driver = format!("qcow2{}", file("", "top.qcow2"));
            if is_overlay {
                driver += &format!(",backing.driver=raw{}", file("backing.", "disk.img"));
            }
            let directory = prepare();
            let _peer = peers::start(peers::storage_daemon_on(bench, &driver), directory.path());
            [load(connect(&directory.path().join(peers::SOCKET)), relay)]
        })
    }));
    contenders
}

/// Of an image that is fully allocated, and in the page cache.
pub fn reads(bench: &Bench) -> Vec<Table> {
    let image = &TestImage::new(Store::Cached);
    let load = |client, relay: Relay<'_>| READS.run(&mut [client], image, relay).rate;
    let mut contenders = contenders(bench, image, false, &load);
    let settings = 1..contenders.len();
    contenders.push(Contender::relayed("gangway, raw", |relay| {
        let daemon = &image.serve(bench, &image.store.flag("disk")).daemon;
        [load(connect(&daemon.path("disk.sock")), relay)]
    }));
    let mut tables = bench.compare(&["k IOPS"], &contenders);
    keep_best(&mut tables, settings);
    tables
}

/// Writes 4 KiB into each cluster of a fresh overlay, in a random order, and then flushes. The base is full of data.
pub fn first_writes(bench: &Bench, store: Store) -> Vec<Table> {
    let image = &TestImage::new(store);
    let load = |mut client: BlkClient, relay: Relay<'_>| {
        let mut offsets: Vec<u64> = (0..IMAGE_LEN as u64).step_by(CLUSTER_LEN).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut offsets);
        (0..READS.depth)
            .for_each(|slot| client.buffer(slot).copy_from_slice(&random_bytes(1, READS.len)));
        let (count, mut time) = (offsets.len(), Duration::ZERO);
        let mut done = Vec::from_iter((0..READS.depth).map(|slot| (slot, 0)));
        // The work has an end, so each turn does its part of it, and all of the time counts.
        relay.take_turns(|period| {
            let part = (count as f64 * period.div_duration_f64(WHOLE_RELAY)).ceil() as usize;
            let (start, mut wanted) = (Instant::now(), part.min(offsets.len()));
            while wanted > 0 {
                client.poll(&mut done);
                for (slot, errno) in done.drain(..wanted.min(done.len())) {
                    assert_eq!(errno, 0, "a request failed");
                    let offset = offsets.pop().expect("so many are left");
                    let parts = std::slice::from_ref(&(0..READS.len));
                    client.submit(slot, &BlkRequest::Write { offset, parts });
                    wanted -= 1;
                }
            }
            time += start.elapsed();
        });
        let start = Instant::now();
        done.extend(client.wait());
        client.submit(0, &BlkRequest::Flush);
        done.extend(client.wait());
        assert!(offsets.is_empty() && done.iter().all(|(_, errno)| *errno == 0));
        count as f64 / (time + start.elapsed()).as_secs_f64() / 1e3
    };
    let contenders = contenders(bench, image, true, &load);
    let mut tables = bench.compare(&["k IOPS"], &contenders);
    keep_best(&mut tables, 1..contenders.len());
    tables
}
