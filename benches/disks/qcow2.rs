//! qcow2 images, against qemu-storage-daemon.

use std::time::Instant;

use gangway_rig::{BlkClient, BlkRequest, command, random_bytes, run};

use super::{IMAGE_LEN, READS, Store, TestImage, keep_best, peers};
use crate::Bench;
use crate::report::Table;
use crate::rounds::Contender;

const CLUSTER_LEN: usize = 64 << 10;

fn qemu_img(image: &TestImage, line: &str) {
    run(command("qemu-img", line).current_dir(image.directory()));
}

/// Each serves top.qcow2 to `load`, after `prepare`.
fn contenders<'a>(
    bench: &'a Bench,
    image: &'a TestImage,
    prepare: &'a dyn Fn(),
    load: &'a dyn Fn(BlkClient) -> f64,
) -> Vec<Contender<'a>> {
    let connect =
        |socket| BlkClient::connect(&image.directory().join(socket), 1, READS.depth, READS.len);
    let direct = if image.store.is_direct() { "on" } else { "off" };
    let mut contenders = vec![Contender::new("gangway", move || {
        prepare();
        let disk =
            format!("--blk socket=disk.sock,path=top.qcow2,format=qcow2,backing=.,direct={direct}");
        let _daemon = bench.start_daemon(image.directory(), &disk);
        [load(connect("disk.sock"))]
    })];
    contenders.extend(peers::storage_daemon_settings(image).into_iter().map(|setting| {
        Contender::new(format!("{} {setting}", peers::STORAGE_DAEMON), move || {
            prepare();
            let file = |prefix| {
                setting.split(',').map(|key| format!(",{prefix}file.{key}")).collect::<String>()
            };
            let has_base =
                run(command("qemu-img", "info top.qcow2").current_dir(image.directory()))
                    .contains("backing");
            let base = if has_base {
                file("backing.")
                    + ",backing.driver=raw,backing.file.driver=file,backing.file.filename=disk.img"
            } else {
                String::new()
            };
            let driver =
                format!("qcow2,file.driver=file,file.filename=top.qcow2{}{base}", file(""));
            let _peer = peers::start(peers::storage_daemon_on(bench, &driver), image);
            [load(connect(peers::SOCKET))]
        })
    }));
    contenders
}

/// Of an image that is fully allocated, and in the page cache.
pub fn reads(bench: &Bench) -> Vec<Table> {
    let image = &TestImage::new(Store::Cached);
    qemu_img(image, "convert -t writethrough -f raw -O qcow2 disk.img top.qcow2");
    let load = |client| READS.run(&mut [client], image).rates[0];
    let mut contenders = contenders(bench, image, &|| (), &load);
    let settings = 1..contenders.len();
    contenders.push(Contender::new("gangway, raw", || {
        let daemon = bench.start_daemon(image.directory(), &image.store.flag("disk"));
        [load(BlkClient::connect(&daemon.path("disk.sock"), 1, READS.depth, READS.len))]
    }));
    let mut tables = bench.compare(&["k IOPS"], &contenders);
    keep_best(&mut tables, settings);
    tables
}

/// Writes 4 KiB into each cluster of a fresh overlay, in a random order, and then flushes. The base is full of data.
pub fn first_writes(bench: &Bench, store: Store) -> Vec<Table> {
    let image = &TestImage::new(store);
    let prepare = || qemu_img(image, "create -f qcow2 -b disk.img -F raw top.qcow2");
    let load = |mut client: BlkClient| {
        let mut offsets: Vec<u64> = (0..IMAGE_LEN as u64).step_by(CLUSTER_LEN).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut offsets);
        (0..READS.depth)
            .for_each(|slot| client.buffer(slot).copy_from_slice(&random_bytes(1, READS.len)));
        let (start, count, mut done) =
            (Instant::now(), offsets.len(), Vec::from_iter((0..READS.depth).map(|slot| (slot, 0))));
        while !offsets.is_empty() {
            for ((slot, errno), offset) in done.drain(..).zip(std::iter::from_fn(|| offsets.pop()))
            {
                assert_eq!(errno, 0, "a request failed");
                client.submit(
                    slot,
                    &BlkRequest::Write { offset, parts: std::slice::from_ref(&(0..READS.len)) },
                );
            }
            client.poll(&mut done);
        }
        done.extend(client.wait());
        client.submit(0, &BlkRequest::Flush);
        assert!(
            done.into_iter().chain(client.wait()).all(|(_, errno)| errno == 0),
            "a request failed"
        );
        count as f64 / start.elapsed().as_secs_f64() / 1e3
    };
    let contenders = contenders(bench, image, &prepare, &load);
    let mut tables = bench.compare(&["k IOPS"], &contenders);
    keep_best(&mut tables, 1..contenders.len());
    tables
}
