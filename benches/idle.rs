//! What the daemon costs while its devices are connected and have nothing to do.

use std::thread::sleep;
use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, Pages, VirtioUser, testpmd};

use crate::Bench;
use crate::bench::{WARM_UP, scratch};
use crate::report::Table;

const PERIOD: Duration = Duration::from_secs(10);

pub fn three_devices(bench: &Bench) -> Vec<Table> {
    let directory = scratch();
    let directory = directory.path();
    std::fs::write(directory.join("disk.img"), [0; 4096]).expect("no room for an image");
    let daemon = bench.start_daemon(
        directory,
        "--blk socket=disk.sock,path=disk.img --net socket=a.sock --net socket=b.sock",
    );
    let mut disk = BlkClient::connect(&directory.join("disk.sock"), 1, 1, 4096);
    disk.submit(0, &BlkRequest::Flush);
    assert_eq!(disk.wait(), [(0, 0)]);
    let testpmd = testpmd(&bench.network, directory, bench.client_cpu, Pages::Ordinary);
    let mut ports =
        VirtioUser::start(testpmd, directory, &["a.sock", "b.sock"], "queue_size=256", "");
    ports.bridge();
    sleep(WARM_UP);

    let (before, start) = (daemon.cpu_time(), Instant::now());
    sleep(PERIOD);
    let share = daemon.cpu_time().saturating_sub(before).div_duration_f64(start.elapsed());
    let mib = daemon.resident_kib() as f64 / 1024.0;
    let figures = [("millionths of a core", 1e6 * share), ("MiB resident", mib)];
    figures.map(|(unit, figure)| Table::new(unit, [("gangway", vec![figure])])).into()
}
