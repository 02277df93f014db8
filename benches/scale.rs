//! Many VMs that flood one poller, and a quiet one beside them. One thread plays them all.

use std::time::{Duration, Instant};

use gangway_pmd::{Address, Frame, Link, MAX_FRAME_LEN, Port};
use gangway_rig::Daemon;
use gangway_rig::frames::frame;

use crate::Bench;
use crate::bench::{MEASURE, WARM_UP, percentiles};
use crate::disks::{Reader, Store, TestImage};
use crate::report::Table;
use crate::rounds::Contender;

const DEPTH: usize = 32;
const FRAME_LEN: usize = 1500;
const FRAMES_UNDER_WAY: usize = 64;
/// Between the quiet VM's requests.
const PAUSE: Duration = Duration::from_micros(100);
const HONEST: &str = "the daemon is honest";

/// Has a disk on tmpfs, and sends frames from one port to another.
struct Vm {
    disk: Reader,
    ports: [Port; 2],
    frame: Vec<u8>,
    inbox: Box<Frame>,
    frames_under_way: usize,
}

impl Vm {
    fn devices(number: usize) -> String {
        let port = |side| {
            format!("--net socket={number}-{side}.sock,switch={number},mac=02:00:00:00:00:0{side} ")
        };
        Store::Tmpfs.flag(&number.to_string()) + &port(1) + &port(2)
    }

    fn connect(daemon: &Daemon, number: usize) -> Self {
        let port = |side| Address::Socket(daemon.path(&format!("{number}-{side}.sock")));
        Self {
            disk: Reader::connect(&daemon.path(&format!("{number}.sock"))),
            ports: [1, 2].map(|side| Port::open(&port(side), 1).expect(HONEST).remove(0)),
            frame: frame(1, 2, FRAME_LEN),
            inbox: Box::new([0; MAX_FRAME_LEN]),
            frames_under_way: 0,
        }
    }

    /// Has so many reads and frames under way, and returns how many of each have come back.
    fn turn(&mut self, [reads, frames]: [usize; 2]) -> [usize; 2] {
        let [sender, receiver] = &mut self.ports;
        while self.frames_under_way < frames && sender.send(&self.frame).expect(HONEST) {
            self.frames_under_way += 1;
        }
        sender.flush().expect(HONEST);
        let arrived =
            std::iter::from_fn(|| receiver.receive(&mut self.inbox).expect(HONEST)).count();
        self.frames_under_way -= arrived;
        [self.disk.turn(reads), arrived]
    }
}

/// Takes turns at one read and one frame, and times each.
struct Quiet {
    vm: Vm,
    /// Which of the two is next or under way.
    kind: usize,
    since: Instant,
    is_waiting: bool,
    times: [Vec<Duration>; 2],
}

impl Quiet {
    fn turn(&mut self) {
        let mut wanted = [0; 2];
        if !self.is_waiting && self.since.elapsed() >= PAUSE {
            (wanted[self.kind], self.since, self.is_waiting) = (1, Instant::now(), true);
        }
        if self.is_waiting && self.vm.turn(wanted) != [0; 2] {
            self.times[self.kind].push(self.since.elapsed());
            (self.kind, self.since, self.is_waiting) = (1 - self.kind, Instant::now(), false);
        }
    }
}

/// Each count of flooding VMs is a contender, and the first is compared with the others.
pub fn crowds(bench: &Bench, counts: &[usize]) -> Vec<Table> {
    let image = &TestImage::new(Store::Tmpfs);
    let units = [
        "million reads and frames a second",
        "k IOPS",
        "Mpps",
        "best served VM over the worst",
        "µs for the quiet VM's read, p50",
        "µs for the quiet VM's read, p99",
        "µs for the quiet VM's frame, p50",
        "µs for the quiet VM's frame, p99",
    ];
    let contender =
        |&count| Contender::new(format!("{count} flooding"), move || measure(bench, image, count));
    bench.compare(&units, &counts.iter().map(contender).collect::<Vec<_>>())
}

fn measure(bench: &Bench, image: &TestImage, count: usize) -> Vec<f64> {
    let daemon =
        bench.start_daemon(image.directory(), &(0..=count).map(Vm::devices).collect::<String>());
    let mut crowd: Vec<_> = (0..count).map(|number| Vm::connect(&daemon, number)).collect();
    let vm = Vm::connect(&daemon, count);
    let mut quiet =
        Quiet { vm, kind: 0, since: Instant::now(), is_waiting: false, times: [vec![], vec![]] };

    let [_, figures] = [WARM_UP, 2 * MEASURE].map(|period| {
        let (start, mut done) = (Instant::now(), vec![[0; 2]; count]);
        while start.elapsed() < period {
            quiet.turn();
            for (vm, done) in crowd.iter_mut().zip(&mut done) {
                let [reads, frames] = vm.turn([DEPTH, FRAMES_UNDER_WAY]);
                *done = [done[0] + reads, done[1] + frames];
                // So the thread's other work adds at most one turn to what is timed.
                quiet.turn();
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        let [reads, frames] =
            [0, 1].map(|kind| done.iter().map(|done| done[kind]).sum::<usize>() as f64 / seconds);
        let totals = done.iter().map(|[reads, frames]| reads + frames);
        let unfairness =
            totals.clone().max().unwrap_or(1) as f64 / totals.min().unwrap_or(1) as f64;
        let latencies = std::mem::take(&mut quiet.times).map(percentiles);
        [&[(reads + frames) / 1e6, reads / 1e3, frames / 1e6, unfairness], latencies.as_flattened()]
            .concat()
    });
    figures
}
