//! How long a guest's disk stands still when the daemon is killed and started again.

use std::time::Instant;

use gangway_rig::{Base, DiskLoad};

use crate::Bench;
use crate::image::{Store, TestImage};
use crate::report::Table;

const KILLS: usize = 101;

pub fn restart(bench: &Bench) -> Vec<Table> {
    let image = TestImage::new(Store::Direct);
    let start = || bench.start_daemon(image.directory(), "--blk socket=disk.sock,path=disk.img");
    let mut daemon = start();
    let mut load = DiskLoad::connect(&daemon.path("disk.sock"), false, 0);
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..KILLS {
        load.run(fastrand::usize(100..200));
        let mut last = Instant::now();
        let mut lap = |stage: usize| {
            times[stage]
                .push(std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64() * 1e3);
        };
        daemon.process.kill();
        lap(0);
        load.top_up();
        daemon = start();
        lap(1);
        load.reconnect(Base::Other);
        load.drain();
        lap(2);
    }
    load.assert_stored_in(&image.path());
    let stages = [
        "from the kill to the exit",
        "from the start to ready",
        "from connecting to the last of 32 requests",
    ];
    vec![Table::new("ms", stages.into_iter().zip(times))]
}
