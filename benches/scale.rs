//! Many VMs that flood one poller, and a quiet one beside them. One thread plays them all.

use std::time::{Duration, Instant};

use gangway_pmd::{Address, Frame, Link, MAX_FRAME_LEN, Port};
use gangway_rig::Daemon;
use gangway_rig::frames::frame;

use crate::Bench;
use crate::bench::percentiles;
use crate::disks::Reader;
use crate::image::{Store, TestImage};
use crate::relay::{Relay, means};
use crate::report::Table;
use crate::rounds::Contender;

const DEPTH: usize = 32;
const FRAME_LEN: usize = 1500;
const FRAMES_UNDER_WAY: usize = 64;
const FRAMES_AT_A_STRETCH: usize = 8;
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

    /// Has so many reads and frames under way, and returns how many of each have come back. It calls
    /// `between` often, so that this work adds little to what the same thread is timing.
    fn turn(&mut self, [reads, frames]: [usize; 2], mut between: impl FnMut()) -> [usize; 2] {
        let [sender, receiver] = &mut self.ports;
        while self.frames_under_way < frames && sender.send(&self.frame).expect(HONEST) {
            self.frames_under_way += 1;
            if self.frames_under_way.is_multiple_of(FRAMES_AT_A_STRETCH) {
                between();
            }
        }
        sender.flush().expect(HONEST);
        let mut arrived = 0_usize;
        while receiver.receive(&mut self.inbox).expect(HONEST).is_some() {
            arrived += 1;
            if arrived.is_multiple_of(FRAMES_AT_A_STRETCH) {
                between();
            }
        }
        between();
        self.frames_under_way -= arrived;
        let finished = self.disk.turn(reads);
        between();
        [finished, arrived]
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
        if self.is_waiting && self.vm.turn(wanted, || ()) != [0; 2] {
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
    let contender = |&count| {
        Contender::relayed(format!("{count} flooding"), move |relay| {
            measure(bench, image, count, relay)
        })
    };
    bench.compare(&units, &counts.iter().map(contender).collect::<Vec<_>>())
}

fn measure(bench: &Bench, image: &TestImage, count: usize, relay: Relay<'_>) -> Vec<f64> {
    let daemon = &image.serve(bench, &(0..=count).map(Vm::devices).collect::<String>()).daemon;
    let mut crowd: Vec<_> = (0..count).map(|number| Vm::connect(daemon, number)).collect();
    let vm = Vm::connect(daemon, count);
    let mut quiet =
        Quiet { vm, kind: 0, since: Instant::now(), is_waiting: false, times: [vec![], vec![]] };

    let turns = relay.take_turns(|period| {
        let (start, mut done) = (Instant::now(), vec![[0; 2]; count]);
        while start.elapsed() < period {
            quiet.turn();
            for (vm, done) in crowd.iter_mut().zip(&mut done) {
                let [reads, frames] = vm.turn([DEPTH, FRAMES_UNDER_WAY], || quiet.turn());
                *done = [done[0] + reads, done[1] + frames];
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        let rates: Vec<_> = done.as_flattened().iter().map(|&it| it as f64 / seconds).collect();
        (rates, std::mem::take(&mut quiet.times))
    });
    let rates = means(turns.iter().map(|(rates, _)| rates));
    let vms: &[[f64; 2]] = rates.as_chunks().0;
    let [reads, frames] = [0, 1].map(|kind| vms.iter().fold(0.0, |sum, vm| sum + vm[kind]));
    let totals = vms.iter().map(|[reads, frames]| reads + frames);
    let [best, worst] = [f64::max, f64::min].map(|pick| totals.clone().reduce(pick).unwrap_or(1.0));
    let latencies = [0, 1].map(|kind| {
        percentiles(turns.iter().flat_map(|(_, times)| &times[kind]).copied().collect())
    });
    [&[(reads + frames) / 1e6, reads / 1e3, frames / 1e6, best / worst], latencies.as_flattened()]
        .concat()
}
