//! How the time to start, reload and stop grows with the number of devices.

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use gangway_pmd::raw::Connection;
use gangway_rig::memory::guest_memory;
use rustix::process::{Resource, getrlimit};

use crate::Bench;
use crate::bench::scratch;
use crate::report::Table;
use crate::rounds::Contender;

const COUNTS: [usize; 3] = [4000, 2000, 500];
const HONEST: &str = "the daemon is honest";

pub fn life_cycle(bench: &Bench) -> Vec<Table> {
    // The daemon needs about this many files for a device, and this many more for its guest.
    let (for_device, for_guest) = (1.5, 7.5);
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) as f64;
    let share = (limit / COUNTS[0] as f64 - for_device) / for_guest;
    let fifths = ((5.0 * share) as usize).clamp(1, 5);
    let stop = format!("ms to stop, {}% connected", 20 * fifths);
    let units = [
        &stop,
        "ms to start",
        "ms for a reload that changes nothing",
        "ms for a reload that restarts all",
    ];
    let contender = |count| {
        Contender::new(format!("{count} devices"), move || {
            measure(bench, count, count / 5 * fifths)
        })
    };
    bench.compare(&units, &COUNTS.map(contender))
}

/// Every other device is a disk on an image of its own. The ports are on switches of ten.
fn write_config(directory: &Path, count: usize, queues: u16) {
    let table = |number: usize| {
        let (kind, key) = match number % 2 {
            0 => ("blk", format!("path = '{number}.img'")),
            _ => (
                "net",
                format!(
                    "switch = '{}'\nmac = '02:00:00:00:{:02x}:{:02x}'",
                    number / 20,
                    number >> 8,
                    number & 255
                ),
            ),
        };
        format!("[[{kind}]]\nsocket = '{number}.sock'\nqueues = {queues}\n{key}\n")
    };
    let text = "on-full = 'wait'\n".to_owned() + &(0..count).map(table).collect::<String>();
    fs::write(directory.join("gangway.toml"), text).expect("no room for a file");
}

fn measure(bench: &Bench, count: usize, connected: usize) -> [f64; 4] {
    let directory = scratch();
    let directory = directory.path();
    for number in (0..count).step_by(2) {
        let image = File::create(directory.join(format!("{number}.img")));
        image.and_then(|image| image.set_len(1 << 20)).expect("no room for an image");
    }
    write_config(directory, count, 1);
    rustix::fs::syncfs(File::open(directory).expect("it was just made")).expect("the store works");

    let (mut daemon, start) = timed(|| bench.start_daemon(directory, "--config gangway.toml"));
    assert!(!daemon.control("list", "").contains("failed"), "it was ready too early");
    let (_, idle_reload) = timed(|| daemon.control("reload", ""));
    write_config(directory, count, 2);
    let (news, full_reload) = timed(|| daemon.control("reload", ""));
    assert_eq!(news.matches("restarted").count(), count);

    let memory = guest_memory();
    let connect = |number: usize| {
        let socket = directory.join(format!("{number}.sock"));
        let mut connection = Connection::open(&socket, &[], &memory).expect(HONEST);
        // The daemon keeps the queues running, whatever becomes of our ends of their files.
        (0..=number % 2).for_each(|index| _ = connection.add_queue(index, 8, 0).expect(HONEST));
        connection
    };
    let _guests: Vec<Connection> = (0..connected).map(connect).collect();
    let (status, stop) = timed(|| daemon.process.terminate());
    assert!(status.success(), "a device did not stop");
    [stop, start, idle_reload, full_reload]
}

/// Also returns the milliseconds that `work` has taken.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64() * 1e3)
}
